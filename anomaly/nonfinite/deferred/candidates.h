#pragma once

#include "anomaly/nonfinite/deferred/flow.h"

namespace torchblame::detail {

/// What can be said of a kind of value at a spot, when results on the way there are not known.
struct Guess {
  /// The origin is null if the blame rule can decide, or if no op can have made the value.
  OriginPtr origin;
  bool is_from_outside = false;  ///< No op can have made it.
};

/// Looks back from a bad spot through the results that are not known, up to those that are. If one
/// op is left that can have made the value, that is its birth. If more are left, the origin has a
/// doubt that lists them. `is_refuted` says that something unseen may have written to a tensor.
Guess guess_origin(const Flow& flow, Spot bad, NonFinite kind, bool is_refuted);

/// True for an op that can make a non-finite value from ordinary ones: not only by an overflow.
bool is_singular(const Entry& entry);
bool may_be_singular(const OpInfo& op);

/// True if an op's operand is so much larger than its result that it is not worth reading.
bool is_sampled(const Entry& entry, const Use& operand);

}  // namespace torchblame::detail
