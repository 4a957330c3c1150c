#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "anomaly/nonfinite/provenance.h"
#include "anomaly/ops/call.h"
#include "anomaly/tensors/tensors.h"

// Applies the blame rule to calls on the CPU, where the values are at hand.

namespace torchblame::detail {

/// The number arguments that are not finite, and whether the result's dtype is the narrower.
Event event_of(const Call& call, const Operand& result);

/// The operands that feed `result`, or all, with the values of those up to `census_limit`.
OpFacts facts_of(const Call& call, const Operand* result, std::int64_t census_limit);

/// True if the call makes one value, with a node.
bool may_make_loss(const Call& call);

/// True if the op picks a small part of `operand`, as a batch from a data set: not worth reading.
bool is_sampled(const OpInfo& op, std::int64_t operand_size, std::int64_t result_size);

/// Where the custom Function that returned `tensor` was called, if one did.
std::optional<Context> custom_function_of(const at::Tensor& tensor);
OriginPtr born_in_function(Context context, NonFinite kind, TensorFacts facts);

/// A NaN that comes back as a Python number is the one that `item()` took out, if it took one.
OriginPtr origin_of_nan_number();

/// Answers the rule from the values of a call. `inputs` describes `sources`, which are among its
/// operands. A tensor whose values are not on the CPU gives only its shape.
std::unique_ptr<Probe> probe_call(const Call& call, const Operand& result,
                                  std::vector<const Operand*> sources, std::vector<Input> inputs);

/// Marks `result`, which holds `kinds`, with where they came from. If the call has written only a
/// `part` of it, the rest keeps its marks.
void attribute_result(const Call& call, const Operand& result, Kinds kinds,
                      const std::optional<Region>& part, const Origins* presumed = nullptr);

/// The origins of the `kinds` that a tensor holds, as `reader` reads it.
Origins origins_of(const at::Tensor& tensor, Kinds kinds, const OpInfo& reader);

/// Remembers a non-finite `value` that has left `tensor` as a number.
void note_item(const at::Tensor& tensor, double value);

/// A non-finite result on this thread.
struct Sighting {
  OriginPtr origin;
  bool is_scalar = false;           ///< And made with a node, so that it may be a loss.
  double value = 0;                 ///< Of a scalar.
  std::uint64_t node_sequence = 0;  ///< Of the latest node by then.
  Trace trace;                      ///< Only if a later error may concern it.
};

void note_sighting(Sighting sighting);

/// The latest few, newest first.
std::vector<Sighting> recent_sightings();

}  // namespace torchblame::detail
