#pragma once

#include <cstdint>
#include <vector>

// How far the run has come, and how its loss went.

namespace torchblame::detail {

/// A number that is larger at each call. It tells which of two events came first.
std::uint64_t next_tick();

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

/// Lets the next run count from 0, with no history of the loss.
void end_run();

/// How many in-place writes have been logged. A node remembers this, to know which came after it.
std::uint64_t write_count();
void set_write_count(std::uint64_t count);

/// How many calls `anomaly/makers/` has recorded. It tells which of them came before some moment.
std::uint64_t making_count();
void set_making_count(std::uint64_t count);

/// Each line that calls backward has its own history, as a GAN's two losses must not mix.
void record_loss(std::uint64_t call_site, double loss);

/// The history that was last added to, oldest first.
std::vector<double> latest_losses();

void forget_losses();

}  // namespace torchblame::detail
