#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "exceptions/report/facts.h"
#include "exceptions/report/fields.h"

namespace torchblame::detail {

/// With hyphens between their words, these are the codes that programs silence. None may be
/// renamed. `_util/options.py` lists them too, for a command line that has not loaded the binary.
enum class FindingCode : std::uint8_t {
  DeadLossTerm,
  RevivedLoss,
  CutWeight,
  CutByCheckpoint,
  UnregisteredParameter,
  StaleOptimizer,
  ClearedEarly,
  NeverCleared,
  FlatOp,
  LostToRounding,
  ZeroRate,
  Broadcast,
  SquashedTwice,
  DdpBypassed,
  EscapedNan,
  Diverging,
  RanksDrift,
  WrongMode,
  RepeatedData,
};

/// An example is "dead-loss-term".
std::string code_text(FindingCode code);
std::vector<std::string> finding_codes();

/// Tells apart the forms that the fault of one code can take.
enum class FindingForm : std::uint8_t {
  Usual,
  // A value has left torch or its graph in one of these ways.
  Item,
  NumPy,
  List,
  Save,
  Copy,
  Implicit,  ///< A function of torch's has called `detach`.
  Threshold,
  // An optimizer holds the wrong weights, because this came last.
  Assignment,
  Construction,
  Weights,
  // A rate was set by a scheduler that has been stepped, or by one that has not.
  Scheduled,
  Unstepped,
  Closure,  ///< The optimizer calls a closure for its gradients.
  // An optimizer holds only frozen weights, and the line that has frozen them is known or is not.
  Frozen,
  FrozenUnseen,
  Twin,  ///< An optimizer holds the same weights as an earlier one.
  // The ranks differ because of a cast or a move, a write to one's gradients, or their rates.
  Moved,
  Rewritten,
  Rates,
  // A model trains in evaluation mode, has dropout in that mode, or is evaluated in the other.
  LeftInEval,
  DropoutInEval,
  EvalUndone,
  // Workers share the state of a generator, or a sampler repeats its order.
  SharedGenerator,
  SameOrder,
};

/// A fault that raises nothing.
struct FindingFacts {
  FindingCode code = FindingCode::DeadLossTerm;
  FindingForm form = FindingForm::Usual;
  bool is_term = false;              ///< Only a term of the loss is concerned.
  int steps = 0;                     ///< The fault was seen in this many optimizer steps.
  std::vector<std::string> weights;  ///< These are the first names that are known.
  std::int64_t weight_count = 0;
  std::vector<std::int64_t> first_shape;
  std::string op;
  std::string next_op;  ///< This op has read the result of `op`.
  std::vector<TensorFacts> tensors;
  std::string holder;  ///< A module's attribute of this name holds the weights.
  std::string holder_type;
  std::optional<double> rate;
  std::int64_t ranks = 0;
  std::string unknown_code;  ///< A comment on the blamed line names this, which is no code.
  std::optional<std::int64_t> other_rank;  ///< This rank has been compared with that one.
  std::optional<double> other_rate;
  std::int64_t last_good_step =
      0;  ///< The ranks agreed after this many steps, and not after `steps`.
  TORCHBLAME_FIELDS(code, form, is_term, steps, weights, weight_count, first_shape, op, next_op,
                    tensors, holder, holder_type, rate, ranks, unknown_code, other_rank, other_rate,
                    last_good_step)
};

}  // namespace torchblame::detail
