#pragma once

#include <optional>

#include "anomaly/graph/value.h"
#include "exceptions/report/rejected.h"

// The steps from which the walks for forms, values and paths are made.

namespace torchblame::detail {

/// The op that gave a tensor's storage its dtype and its device, or else the first that filled it.
/// This and the next three are for a report's graph, and return null if the op is not known.
const Value* root_of(const TensorRead& read);
/// The op that gave a tensor its shape: a view, or that root.
const Value* shaper_of(const TensorRead& read);
/// The last op that put values into a tensor's storage, unless an unseen write has followed it.
const Value* writer_of(const TensorRead& read);
/// The same for a tensor whose version is not known.
const Value* last_seen_writer_of(const TensorRead& read);

/// True if one line has called the ops of both values, from wherever that line was reached.
bool are_of_one_line(const Value& first, const Value& second);

/// The op to which something has been followed.
struct TrailEnd {
  const Value* value;
  Reach reach;
  std::optional<Form> before;  ///< The main operand of its call had this form.
  Form after = value->form;
  std::size_t dim = 0;  ///< A size that was followed is in this dimension of `value`.
  /// A dtype has spread to this operand of this op, on its way from `value`.
  const Value* promoter = nullptr;
  const TensorRead* promoted = nullptr;
};

/// The end at an op whose operands do not have what is followed.
TrailEnd end_at(const Value& value);

/// The end at an op that has only passed on what is followed, from a tensor that is not known.
inline std::optional<TrailEnd> lost_after(const Value* value) {
  return value == nullptr ? std::nullopt : std::optional(TrailEnd{value, Reach::Earliest});
}

/// Follows a tensor's values back through copies and selections, to the op that computed them.
std::optional<TrailEnd> follow_values(TensorRead read);

struct RoundedAt {
  const Value* value = nullptr;
  bool is_at_one = false;  ///< The op has rounded to 1, and its result was then taken from 1.
};

/// The op whose rounding has made the zeros of a tensor, if those can come from no other.
RoundedAt find_underflow(TensorRead read);

}  // namespace torchblame::detail
