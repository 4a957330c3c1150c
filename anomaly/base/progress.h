#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

// How far the run has come, and how its loss went.

namespace torchblame::detail {

struct Progress {
  std::atomic<std::int64_t> backward_calls{0};
  std::atomic<std::int64_t> optimizer_steps{0};
  std::atomic<std::uint64_t> round{1};  ///< Grows with each backward call, and is never reset.
};

Progress& progress();

/// Each line that calls backward has its own history, as a GAN's two losses must not mix.
void record_loss(std::uint64_t call_site, double loss);

/// The history that was last added to, oldest first.
std::vector<double> latest_losses();

void forget_losses();

}  // namespace torchblame::detail
