#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <vector>

#include "anomaly/explain/births.h"
#include "anomaly/provenance/inspect.h"

namespace torchblame::detail {

/// A non-finite value that has reached something that matters. Its lines are not looked up yet.
struct Harm {
  HarmFacts facts;
  WeakStorage named;  ///< The report names this storage, or the gradient of it.
  OriginPtr origin;
  Context where;
  const Blame* traced_line = nullptr;  ///< If `where` is a compiled call, this is the line inside.
  bool origin_is_hidden = false;       ///< The value was born in that compiled code.
  GraphClues clues;
  std::span<const at::Tensor> weights;  ///< The report says whether these are intact.
  bool shows_losses = false;
};

/// The harm that `bad` does here and now.
Harm harm_of(const BadTensor& bad, Harmed subject, FoundAt found_at);

Diagnosis explain_harm(const Harm& harm);

}  // namespace torchblame::detail
