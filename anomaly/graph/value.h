#pragma once

#include <limits>
#include <optional>

#include "anomaly/base/record_memory.h"
#include "anomaly/record/records.h"
#include "anomaly/record/weights.h"
#include "exceptions/report/evidence.h"

namespace torchblame::detail {

/// How a value has come into the graph.
enum class Source : std::uint8_t {
  Op,
  View,      ///< The value shares its input's elements. Its op is null if none was seen.
  Leaf,      ///< The value requires grad. It has an input if known ops have computed it.
  Function,  ///< The value has a node of which no op tells, as a custom Function's result has.
  Unknown,   ///< The value is a constant from before the graph began.
  Number,    ///< The value is a Python number.
  Lift,      ///< The value was made from numbers, a list or an array.
  Exit,      ///< The value is its input, as that left torch.
};

struct Value;

/// A tensor as an op has read it.
struct TensorRead {
  const Form& form() const;

  const Value* value = nullptr;
  /// This is the latest result in the tensor's storage before the read, or null.
  const Value* latest = nullptr;
  const void* storage = nullptr;  ///< This address can only be compared.
  ViewId view;
  std::uint8_t argument = 0;
  bool requires_grad = false;
  bool is_shared = false;  ///< See `may_be_shared`.
};

/// One tensor or number of a forward pass.
struct Value {
  using Inputs = RecordVector<Value*>;

  /// True if the op is of one of these kinds, each a `Math`, a `Family` or a `Special`.
  bool is(auto... kinds) const { return op != nullptr && (op->is(kinds) || ...); }
  /// True if this has the values of its first input, perhaps in another shape or dtype.
  bool passes_on() const {
    return !inputs.empty() && !cut && (source == Source::View || is(Family::Copy, Math::Clone));
  }
  bool sets_values() const { return tick != 0 && act != Act::Views && act != Act::Adopts; }
  /// These two are about the `dim` of an op that has one. The length is 0 if it is not known.
  std::size_t axis() const { return static_cast<std::size_t>(dim < 0 ? dim + form.rank() : dim); }
  std::int64_t axis_length() const { return axis() < form.sizes.size() ? form.sizes[axis()] : 0; }

  std::uint64_t id = 0;  ///< An input has a smaller id than its result.
  Source source = Source::Op;
  bool has_graph = false;
  std::optional<CutKind> cut;  ///< An input has a graph, and this value has lost it.
  FindingForm exit = FindingForm::Usual;
  bool views_vector = false;   ///< The value is a view of a tensor with one dimension.
  bool is_under_grad = false;  ///< Gradients were on as the latest node before it was made.
  /// The tensor was computed with a graph, and has lost that without any op, as by `.data`.
  bool is_cut_unseen = false;
  bool reads_freed_graph = false;  ///< A backward pass had freed its input's graph.
  int dim = 0;
  const OpInfo* op = nullptr;
  Trace trace;
  Form form;
  std::int64_t numel = 1;
  /// This is known for a number, an exit and a lift, and in a survey for a scalar on the CPU.
  double number = std::numeric_limits<double>::quiet_NaN();
  std::uint64_t node = 0;  ///< In a survey, the value's node has this sequence number.
  /// These two identify backward passes by `Graph::first_id_of_pass`: the one that the value was
  /// made for, and the first that has gone through it, which is 0 if none has.
  std::uint64_t made_for = 0;
  std::uint64_t differentiated_in = 0;
  WeightPtr weight;  ///< A survey sets this for a leaf.
  Inputs inputs;

  // The fields from here on say what an op has done to a storage. `tick` is 0 for any other value.
  std::uint64_t tick = 0;
  std::optional<std::int64_t> step;
  std::uint32_t call_key = 0;
  Act act = Act::Makes;
  Rounding rounding = Rounding::Unknown;
  bool has_more_operands = false;  ///< Some tensors that the op has read are not among `reads`.
  bool is_shared = false;          ///< See `may_be_shared`.
  ViewId view;
  const void* storage = nullptr;
  const Value* earlier = nullptr;  ///< This is the previous result in the same storage.
  RecordVector<TensorRead> reads;  ///< A survey has no use for these, and leaves them out.
};

inline const Form& TensorRead::form() const {
  return value->form;
}

}  // namespace torchblame::detail
