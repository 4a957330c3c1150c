#pragma once

#include <cstdint>
#include <optional>

#include "exceptions/report/evidence.h"

// The rule that says whether a program has dealt with a bad step. It sees only flags.

namespace torchblame::detail {

/// When a held alarm is looked at again.
enum class Deadline : std::uint8_t { NextBackward, EndOfThread, End };

enum class GradientsNow : std::uint8_t { Bad, Finite, Cleared };

/// What has become of the tensors that updates have made from the weights and a bad value.
enum class Rebound : std::uint8_t {
  None,      ///< There were none, or the program has dropped them.
  Proposed,  ///< The program has one beside the old weight, as a line search does.
  Adopted,   ///< The program has dropped the old weight, or has gone on training with the new one.
};

/// What the program has done since a call of `backward` met a bad loss or left bad gradients.
struct Conduct {
  bool had_bad_gradients = false;
  GradientsNow gradients = GradientsNow::Bad;
  bool has_tested = false;
  bool has_tested_for_nan = false;  ///< That test was more than a comparison such as `loss < best`.
  bool has_scaler_skipped = false;  ///< The `GradScaler` of the bad gradients has ended its step.
  /// The program has taken the value out of torch, and may have tested it there.
  bool has_read = false;
  bool has_repaired_in_backward = false;  ///< A hook has tested or replaced a bad gradient.
  /// The weights are still finite, or the audit would have said so.
  bool has_changed_weights = false;
  bool has_optimizer = false;
};

/// What becomes of the alarm at a deadline. It stays held if the result is empty.
std::optional<Outcome> judge_conduct(const Conduct& conduct, Deadline deadline);

/// True if no bad gradient is left because the program has replaced it.
bool has_replaced_gradients(const Conduct& conduct);

bool is_forgiven(Outcome outcome);

}  // namespace torchblame::detail
