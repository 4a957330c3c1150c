#pragma once

#include <mutex>
#include <utility>

namespace torchblame::detail {

/// A mutex that is never found locked in the child of a fork. It must live for ever.
///
/// No thread may wait for the GIL while it holds one: `fork` waits for all of them with the GIL.
class Mutex {
 public:
  Mutex();
  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }
  bool try_lock() { return mutex_.try_lock(); }

 private:
  std::mutex mutex_;
};

/// True in a process that was forked after this library was loaded.
bool in_forked_child();

/// The one `T` of the process. It is never destroyed, because daemon threads outlive `main`.
template <class T>
T& immortal() {
  static T* const instance = new T();
  return *instance;
}

/// The one `T` of the process, locked for as long as this object lives.
template <class T>
class Locked {
 public:
  Locked() : shared_(immortal<Shared>()), lock_(shared_.mutex) {}
  T* operator->() const { return &shared_.value; }
  T& operator*() const { return shared_.value; }

 private:
  struct Shared {
    Mutex mutex;
    T value;
  };
  Shared& shared_;
  std::lock_guard<Mutex> lock_;
};

}  // namespace torchblame::detail
