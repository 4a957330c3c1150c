#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "anomaly/ops/call.h"
#include "anomaly/tensors/tensors.h"

// A write of a few rows must not cost a scan of the table that they are in.

namespace torchblame::detail {

/// The elements that a write has touched: one slice of its target at each of some offsets.
class Footprint {
 public:
  /// The result is empty unless the call has written by index, or from a sparse tensor, a small
  /// part of `target`.
  static std::optional<Footprint> of(const Call& call, const Operand& result, const Memory& target);

  Scan scan() const;

  /// The bytes from the first slice to the last, or from the first to the last that is not finite.
  Region hull(bool of_non_finite_only) const;

 private:
  explicit Footprint(const Memory& target) : target_(target) {}
  Layout slice() const;

  friend class FootprintBuilder;
  Memory target_;
  std::vector<std::int64_t> offsets_;
  c10::DimVector sizes_;
  c10::DimVector strides_;
};

/// True if `Footprint::of` may find that the call writes only a part of its target.
bool may_write_part(const Call& call);

}  // namespace torchblame::detail
