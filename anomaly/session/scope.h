#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_set>

#include "torchblame/options.h"

namespace torchblame::detail {

/// A scope's options, and what it remembers across the times that it is entered.
struct Policy {
  explicit Policy(Options chosen) : options(std::move(chosen)) {}
  const Options options;
  bool is_tripwire = false;  ///< An alarm will be followed by a rerun, which needs clean gradients.
  std::atomic<int> bad_steps{0};
  std::unordered_set<std::string> announced;  ///< Guarded in `alarms.cpp`.
};

/// Scopes rank by their ids: the highest that is open sets the options.
using ScopeId = std::uint64_t;
ScopeId next_scope_id();

/// Opens a scope. One without a policy switches watching off.
void open_scope(ScopeId id, std::shared_ptr<Policy> policy);
void close_scope(ScopeId id);

bool is_watching();

/// The policy under which this thread looks for harm, or null if it does not.
std::shared_ptr<Policy> active_policy();

/// torch's anomaly flags as the program has set them. While we watch, the real flag stays on.
struct TorchSwitch {
  bool enabled;
  bool check_nan;
};
TorchSwitch torch_switch();
void set_torch_switch(TorchSwitch state);

/// Takes note if the real flag was switched off behind our back, and switches it on again.
void restore_torch_flag();

}  // namespace torchblame::detail
