#pragma once

#include <pthread.h>

namespace torchblame::detail {

/// This thread's `T`, made on first use.
///
/// A `thread_local T` would be dead for ops that run in later destructors. A pthread key is
/// destroyed after those, is made again if need be, and is left alone when the process exits.
template <class T>
T& per_thread() {
  static thread_local T* instance = nullptr;
  if (instance == nullptr) [[unlikely]] {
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
  }
  return *instance;
}

}  // namespace torchblame::detail
