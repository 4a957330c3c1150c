#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_set>
#include <utility>

#include "torchblame/options.h"

namespace torchblame::detail {

/// A scope's options, and what it remembers across the times that it is entered.
struct Policy {
  explicit Policy(Options chosen) : options(std::move(chosen)) {}
  const Options options;
  /// `replay` runs the step again after an alarm, on clean gradients.
  bool precedes_rerun = false;
  /// `max_skips` is "auto". That needs to see each optimizer's step, so only Python offers it.
  bool holds_alarms = false;
  bool is_of_run = false;  ///< The command line or the environment has set it, and not the program.
  /// The program has before now turned away from bad tensors that it had made from its weights.
  std::atomic<bool> has_recovered_from_rebinding{false};
  /// These count the bad calls in a row that the program has dropped.
  std::atomic<int> bad_backward_calls{0};
  std::atomic<int> bad_grad_calls{0};

  std::atomic<int>& bad_calls(bool of_backward) {
    return of_backward ? bad_backward_calls : bad_grad_calls;
  }

  std::unordered_set<std::string> announced;  ///< Only `deliver` touches this, under its lock.
};

/// Sets the policy of the newest open scope, or none.
void set_scope_policy(std::shared_ptr<Policy> policy);

/// Puts this thread under a policy that overrides the scopes, as `replay` does. Returns the old
/// one.
std::shared_ptr<Policy> swap_own_policy(std::shared_ptr<Policy> policy);
bool has_own_policy();

/// False while a scope of the program's own, or a replayed step, sets the options.
bool is_under_run_policy();

/// The policy under which this thread looks for harm, or null if it does not.
std::shared_ptr<Policy> active_policy();

}  // namespace torchblame::detail
