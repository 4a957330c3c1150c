#pragma once

#include <c10/util/accumulate.h>

#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>

#include "anomaly/base/record_memory.h"
#include "anomaly/ops/op_info.h"
#include "anomaly/stacks/trace.h"
#include "anomaly/survey/weights.h"
#include "anomaly/tensors/glimpse.h"
#include "exceptions/evidence.h"
#include "exceptions/text.h"

namespace torchblame::detail {

/// How a value came onto the tape.
enum class Source : std::uint8_t {
  Op,
  View,      ///< It has the values of its input. Its op is null if that was not seen.
  Leaf,      ///< It requires grad. It has an input if ops on the tape have computed its values.
  Function,  ///< It has a graph of which the tape knows nothing, as a custom Function's result has.
  Unknown,   ///< It is a constant from before the tape began.
  Number,    ///< It is a Python number.
  Lift,      ///< It was made from numbers, a list or an array.
  Exit,      ///< It is its input, as that left torch.
};

/// One tensor or number of a forward pass.
struct Value {
  using Inputs = RecordVector<Value*>;

  bool is(std::initializer_list<std::string_view> stems) const {
    return op != nullptr && is_one_of(op->stem, stems);
  }
  /// True if it has the values of its first input, perhaps in another shape or dtype.
  bool passes_on() const {
    return !inputs.empty() && !cut && (source == Source::View || is({"copy", "clone"}));
  }
  /// These two are about the `dim` of an op that has one. The length is 0 if it is not known.
  std::size_t axis() const { return static_cast<std::size_t>(dim < 0 ? dim + form.rank : dim); }
  std::int64_t axis_length() const { return axis() < form.shape().size() ? form.sizes[axis()] : 0; }

  std::uint64_t id = 0;  ///< It is larger than those of its inputs.
  Source source = Source::Op;
  bool has_graph = false;
  std::optional<CutKind> cut;  ///< An input has a graph, and this has lost it.
  FindingForm exit = FindingForm::Usual;
  bool views_vector = false;   ///< It is a view of a tensor with one dimension.
  bool is_under_grad = false;  ///< Gradients were on as the latest node before it was made.
  const OpInfo* op = nullptr;
  Trace trace;
  Form form;
  std::int64_t numel = 1;
  int dim = 0;
  /// It is known for a number, an exit, and on the CPU for a scalar and the first value of a lift.
  double number = std::numeric_limits<double>::quiet_NaN();
  std::uint64_t node = 0;               ///< Its node has this sequence number.
  std::uint64_t taped_in = 0;           ///< It is `first_id_of_pass` as it was then.
  std::uint64_t differentiated_in = 0;  ///< It is `first_id_of_pass` of the first pass through it.
  WeightPtr weight;                     ///< It is set for a leaf.
  Inputs inputs;
};

}  // namespace torchblame::detail
