#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <span>
#include "anomaly/ops/op_info.h"
#include "anomaly/stacks/trace.h"
#include "anomaly/tensors/glimpse.h"

namespace torchblame::detail {

/// What an op has done to the storage of one of its results.
enum class Act : std::uint8_t {
  Makes,
  Views,
  Adopts,   ///< It has pointed a tensor at the storage, or has reshaped one in place.
  Fills,    ///< It has overwritten all of a storage that was there before.
  Updates,  ///< It has computed all of its values anew from the old ones.
  WritesPart,
};

/// Whether a 0 in the result may stand for a value that was not 0.
enum class Rounding : std::uint8_t { Unknown, None, ToZero };

/// One result of one op, and the tensors that it was made from.
struct Making {
  static constexpr std::size_t kMaxOperands = 3;
  static constexpr std::uint64_t kStillHeld = std::numeric_limits<std::uint64_t>::max();

  std::span<const Glimpse> operands() const { return std::span(slots).first(operand_count); }
  Sight sight_of(const Glimpse& operand) const { return {operand, number}; }
  bool sets_values() const { return act != Act::Views && act != Act::Adopts; }

  /// True if `sight` is of the same storage, and not of a later one at the same address.
  bool concerns(const Sight& sight) const {
    return result.storage == sight.tensor.storage && number < sight.before &&
           sight.before <= held_until;
  }

  std::uint64_t number = 0;  ///< Makings are counted from 1.
  std::uint64_t held_until =
      0;  ///< The storage's address was pinned up to the making of this number.
  const OpInfo* op = nullptr;
  Trace trace;
  std::uint32_t call = 0;  ///< See `Trace::OfCall::key`.
  Act act = Act::Makes;
  Rounding rounding = Rounding::Unknown;
  std::uint8_t operand_count = 0;
  bool has_more_operands = false;
  Glimpse result;
  std::array<Glimpse, kMaxOperands> slots;
};

}  // namespace torchblame::detail
