#pragma once

#include <vector>

#include "anomaly/findings/detector.h"

// Follows a value that has no graph back to where it had one.
namespace torchblame::detail {

struct FoundCut {
  const Value* cut;
  const Value* exit = nullptr;  ///< The value has since left torch here, if it has.

  FindingForm way() const { return exit == nullptr ? FindingForm::Usual : exit->exit; }
};

/// The cuts that a constant descends from, likeliest first. With an `inquiry`, a value that has
/// left torch is followed too, if it comes back unchanged or the source shows that it does.
std::vector<FoundCut> cuts_behind(Value& constant, const Graph& graph, Inquiry* inquiry);

/// The exits whose values have gone into the lift or the op `user`, with no backward pass between.
std::vector<Value*> exits_into(const Value& user, const Graph& graph, Inquiry& inquiry);

/// What the program has written to make a cut, where that is not the op of the cut itself.
FindingForm form_of_cut(const Value& cut, FindingForm exit);

/// The weights of optimizers whose graph a cut has ended, in the order in which they were seen.
std::vector<WeightPtr> weights_behind(const Value& cut);

}  // namespace torchblame::detail
