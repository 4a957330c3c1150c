#pragma once

#include <pthread.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <span>
#include <vector>

#include "anomaly/base/shared_state.h"

namespace torchblame::detail {

/// A `thread_local T` would be dead for ops that run in later destructors. A pthread key is
/// destroyed after those, is made again if need be, and is left alone when the process exits.
template <class T>
struct PerThread {
  static constinit inline thread_local T* instance = nullptr;

  [[gnu::noinline, gnu::cold]] static T& make() {
    static const pthread_key_t key = [] {
      pthread_key_t created{};
      pthread_key_create(&created, [](void* value) {
        instance = nullptr;
        delete static_cast<T*>(value);
      });
      return created;
    }();
    instance = new T();
    pthread_setspecific(key, instance);
    return *instance;
  }
};

/// This thread's `T`, made on first use.
template <class T>
[[gnu::always_inline]] inline T& per_thread() {
  T* instance = PerThread<T>::instance;
  return instance != nullptr ? *instance : PerThread<T>::make();
}

/// This thread's `T`, under a lock that no other thread takes except to read it for a report. A `T`
/// outlives its thread, and is handed to the next new one.
template <class T>
class ThreadLocked {
  struct Instance;
  struct Lease;

 public:
  /// This thread's `T`, looked up once and not locked yet.
  class Own {
   public:
    /// A thread needs no lock to read what only it writes.
    const T& peek() const { return instance_.value; }

   private:
    friend ThreadLocked;
    Instance& instance_ = *per_thread<Lease>().instance;
  };

  ThreadLocked() : ThreadLocked(Own()) {}
  explicit ThreadLocked(const Own& own) : own_(own.instance_), lock_(own_.mutex) {}
  T* operator->() const { return &own_.value; }

  /// Calls `work` with the `T` of each thread, all of them locked.
  template <class Work>
  static void with_all(Work work) {
    const Locked<Instances> instances;
    std::vector<std::unique_lock<Mutex>> locks;
    std::vector<T*> values;
    for (Instance& each : *instances) {
      locks.emplace_back(each.mutex);
      values.push_back(&each.value);
    }
    work(std::span<T* const>(values));
  }

 private:
  struct alignas(64) Instance {
    Mutex mutex;
    T value;
    std::atomic<bool> is_leased{false};
  };
  struct Instances : std::deque<Instance> {};

  struct Lease {
    Lease() {
      const Locked<Instances> instances;
      const auto free =
          std::ranges::find_if(*instances, [](const Instance& each) { return !each.is_leased; });
      instance = free != instances->end() ? &*free : &instances->emplace_back();
      instance->is_leased = true;
    }
    ~Lease() { instance->is_leased = false; }
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    Instance* instance;
  };

  Instance& own_;
  std::lock_guard<Mutex> lock_;
};

}  // namespace torchblame::detail
