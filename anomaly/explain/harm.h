#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "anomaly/explain/births.h"
#include "anomaly/nonfinite/inspect.h"
#include "anomaly/tensors/weak_view.h"

namespace torchblame::detail {

/// A non-finite value that has reached something that matters. Its lines are not looked up yet.
struct Harm {
  HarmFacts facts;
  WeakStorage named;  ///< The report names this storage, or the gradient of it.
  OriginPtr origin;
  Context where;
  const OpInfo* writer = nullptr;      ///< This op ran there, and wrote the value to lasting state.
  const Blame* traced_line = nullptr;  ///< If `where` is a compiled call, this is the line inside.
  bool origin_is_hidden = false;       ///< The value was born in that compiled code.
  GraphClues clues;
  std::vector<WeakView> weights;  ///< The report says whether these are intact.
  std::int64_t unreadable_weights = 0;
  bool has_freed_weights = false;  ///< FSDP frees the copies that a graph has for its leaves.
  std::vector<double> losses;
  std::int64_t backward_calls = 0;
  /// The summary is taken late, unless the harm outlives its step.
  std::optional<std::string> batch;
  std::optional<Context> deadline;       ///< An alarm that had been held is raised here.
  std::optional<Context> backward_call;  ///< This call made the gradient that has reached `where`.

  void add_weights(std::span<const at::Tensor> tensors);
  void add_losses();
};

/// The harm that `bad` does here and now.
Harm harm_of(const BadTensor& bad, Harmed subject, FoundAt found_at);

/// Counts each gradient once, however often it is listed. The last of those that were `inspected`
/// are the gradients.
GradientsState count_gradients(std::span<const at::Tensor> gradients, const Inspection& inspected);

Diagnosis explain_harm(const Harm& harm);

}  // namespace torchblame::detail
