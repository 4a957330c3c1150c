#include "anomaly/base/frontend.h"

#include <atomic>
#include <iostream>

#include "anomaly/session/native_step.h"
#include "anomaly/tensors/tensors.h"
#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {
std::atomic<Host*> installed_host{nullptr};
}  // namespace

std::vector<StateTensor> Host::state() {
  std::vector<StateTensor> tensors;
  for (const NamedState& named : native_step_state()) tensors.push_back(named.state);
  return tensors;
}

std::optional<Name> Host::name_of(const void* storage) {
  for (const NamedState& named : native_step_state()) {
    if (storage_of(named.state.tensor) != storage) continue;
    return Name{named.state.role == StateRole::Parameter ? "parameter" : "buffer", named.path};
  }
  return std::nullopt;
}

void Host::warn(const Report& report) {
  std::cerr << "torchblame: " + to_string(report) + "\n";
}

Host& host() {
  Host* current = installed_host.load(std::memory_order_acquire);
  return current != nullptr ? *current : immortal<Host>();
}

void set_host(Host* replacement) {
  installed_host = replacement;
}

bool has_native_host() {
  return installed_host == nullptr;
}

}  // namespace torchblame::detail
