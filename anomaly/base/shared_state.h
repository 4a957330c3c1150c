#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

namespace torchblame::detail {

/// A mutex that is never found locked in the child of a fork. It must live for ever.
///
/// No thread may wait for the GIL while it holds one: `fork` waits for all of them with the GIL.
class Mutex {
 public:
  Mutex();

  // Inline, as several are taken for each op, and a call into libc costs more than the lock.
  bool try_lock() {
    int expected = kFree;
    return state_.compare_exchange_strong(expected, kHeld, std::memory_order_acquire);
  }

  void lock() {
    if (!try_lock()) wait_and_lock();
  }

  void unlock() {
    if (state_.exchange(kFree, std::memory_order_release) == kWanted) wake_one();
  }

 private:
  [[gnu::noinline, gnu::cold]] void wait_and_lock();
  [[gnu::noinline, gnu::cold]] void wake_one();

  static constexpr int kFree = 0;
  static constexpr int kHeld = 1;
  static constexpr int kWanted = 2;
  std::atomic<int> state_{kFree};
};

/// True in a process that was forked after this library was loaded.
bool in_forked_child();

/// Frees all locks in a copy of a dying process, whose other threads are gone.
void break_locks();

/// Has `reset` called in each forked child, once the locks are free. The result is only there to
/// initialise a constant.
bool on_fork(void (*reset)());

/// Empties a parent's state in its child. Nothing is destroyed, as that could need the GIL.
template <class T>
void abandon(T& state) {
  std::construct_at(&state);
}

template <class T>
[[gnu::noinline, gnu::cold]] T* make_immortal() {
  return new T();
}

/// The one `T` of the process. It is never destroyed, because daemon threads outlive `main`.
template <class T>
[[gnu::always_inline]] inline T& immortal() {
  static T* const instance = make_immortal<T>();
  return *instance;
}

/// How often this thread has made a `Locked`. Only the builds for tests count that.
std::int64_t& shared_locks_taken();

/// The one `T` of the process, locked for as long as this object lives.
template <class T>
class Locked {
 public:
  Locked() : shared_(immortal<Shared>()), lock_(shared_.mutex) {
#ifdef _GLIBCXX_ASSERTIONS
    ++shared_locks_taken();
#endif
  }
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
