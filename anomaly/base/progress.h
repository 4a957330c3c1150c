#pragma once

#include <cstdint>

// How far the run has come.

namespace torchblame::detail {

/// A number that is larger at each call. It tells which of two events came first.
std::uint64_t next_tick();
/// The largest number that `next_tick` has given.
std::uint64_t latest_tick();

struct Progress {
  std::int64_t backward_calls;  ///< This many have begun.
  std::int64_t optimizer_steps;
};

/// The counts since the run began, which are the ones that reports show.
Progress run_progress();

/// The counts since the process began, which never go back.
Progress total_progress();

void count_backward_call();
void count_optimizer_step();

/// The pass of a counted call runs while this lives. Calls of `grad` are not counted.
class CountedPass {
 public:
  CountedPass();
  ~CountedPass();
  CountedPass(const CountedPass&) = delete;
  CountedPass& operator=(const CountedPass&) = delete;

  /// The engine's threads ask this too, so it is not of one thread.
  static bool is_any_running();
};

/// Lets the next run count from 0, with no history of the loss.
void end_run();

}  // namespace torchblame::detail
