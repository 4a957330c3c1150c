#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "anomaly/base/batch.h"
#include "exceptions/report/history.h"

// How the loss of the run went.

namespace torchblame::detail {

/// Each line that calls backward has its own history, as a GAN's two losses must not mix.
void record_loss(std::uint64_t call_site, double loss, std::int64_t backward_call,
                 const Batch* batch);

/// The history that was last added to, oldest first.
std::vector<double> latest_losses();

std::optional<Spike> largest_spike();

/// The result is set once after a loss has stayed high for some calls, and again much later.
std::optional<Explosion> take_explosion();

void forget_losses();

}  // namespace torchblame::detail
