#include "anomaly/base/shared_state.h"

#include <pthread.h>

#include <atomic>
#include <cstddef>
#include <thread>
#include <vector>

namespace torchblame::detail {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<Mutex*> members;
  std::vector<void (*)()> resets;
};

std::atomic<bool> forked{false};

void unlock_first(Registry& registry, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) registry.members[i]->unlock();
  registry.mutex.unlock();
}

// Backs off rather than waits, so the order in which other threads nest their locks is free.
void lock_all() {
  auto& registry = immortal<Registry>();
  for (;;) {
    registry.mutex.lock();
    std::size_t held = 0;
    while (held < registry.members.size() && registry.members[held]->try_lock()) ++held;
    if (held == registry.members.size()) return;
    unlock_first(registry, held);
    std::this_thread::yield();
  }
}

void unlock_all() {
  auto& registry = immortal<Registry>();
  unlock_first(registry, registry.members.size());
}

void enter_child() {
  forked = true;
  unlock_all();
  for (const auto reset : immortal<Registry>().resets) reset();
}

[[maybe_unused]] const int fork_handlers = pthread_atfork(lock_all, unlock_all, enter_child);

}  // namespace

Mutex::Mutex() {
  auto& registry = immortal<Registry>();
  const std::lock_guard lock(registry.mutex);
  registry.members.push_back(this);
}

void Mutex::wait_and_lock() {
  while (state_.exchange(kWanted, std::memory_order_acquire) != kFree) state_.wait(kWanted);
}

void Mutex::wake_one() {
  state_.notify_one();
}

void break_locks() {
  for (Mutex* each : immortal<Registry>().members) each->unlock();
}

bool on_fork(void (*reset)()) {
  auto& registry = immortal<Registry>();
  const std::lock_guard lock(registry.mutex);
  registry.resets.push_back(reset);
  return true;
}

std::int64_t& shared_locks_taken() {
  thread_local std::int64_t taken = 0;
  return taken;
}

bool in_forked_child() {
  return forked.load(std::memory_order_relaxed);
}

}  // namespace torchblame::detail
