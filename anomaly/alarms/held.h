#pragma once

#include <optional>
#include <span>
#include <vector>

#include "anomaly/alarms/bad_step.h"

// Under `max_skips="auto"`, the alarm about a bad loss or gradient waits here for the program to
// deal with it.

namespace torchblame::detail {

/// The run has not recovered after this many dropped steps in a row, or this many bad calls that
/// were never followed by a step or a test.
inline constexpr int kMaxDroppedSteps = 50;
inline constexpr int kMaxHeldCalls = 1000;

bool is_any_alarm_held();

/// Holds the alarm of a bad step. It joins an earlier one of this thread that it goes on from.
void hold(BadStep step);

/// A healthy call of `backward` or `grad` has ended on this thread.
void note_healthy_call(Policy& policy, bool is_backward);

/// A call of `backward` that starts from gradients, as in gradient caching, has reached these
/// weights. A step on them is a step on the bad loss of an alarm that this thread still holds.
void carry_on_held(const Policy& policy, std::span<const at::Tensor> weights,
                   std::span<const at::Tensor> gradients);

/// Forgives, keeps or delivers held alarms: this thread's before its next backward pass or as it
/// ends, and those of all threads at the end. `policy` may be null for all. If the program
/// `has_failed`, a test is no excuse.
void review_held(Deadline deadline, const Policy* policy, bool has_failed = false);

/// Delivers the held alarm that stands against a step on these weights, if one does. `bad_gradient`
/// is the origin of the worst gradient among them, or null if all are finite.
bool raise_if_step_is_unsafe(std::span<const at::Tensor> weights, const Origin* bad_gradient);

/// Forgives the alarms about weights that an optimizer has stepped and has left finite. If it
/// `has_seen_loss` and may have backed away from that, a bad loss is forgiven as well as a bad
/// gradient.
void note_finite_step(std::span<const at::Tensor> weights, bool has_seen_loss);

/// The weights of the held alarms that were intact. Some may belong to no module or optimizer.
std::vector<at::Tensor> weights_of_held();

/// Lets `damage` to lasting state take the blame of the held alarm whose value it is, and ends
/// that.
void merge_held_into(Harm& damage);
/// Does the same, but leaves the alarm held.
void blame_held_for(Harm& damage);

}  // namespace torchblame::detail
