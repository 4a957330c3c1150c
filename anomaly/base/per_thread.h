#pragma once

#include <pthread.h>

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

}  // namespace torchblame::detail
