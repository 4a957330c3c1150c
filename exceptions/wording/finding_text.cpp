#include "exceptions/wording/finding_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "exceptions/report/text.h"
#include "exceptions/rules/silencing.h"
#include "exceptions/wording/autograd_text.h"
#include "exceptions/wording/birth_text.h"
#include "exceptions/wording/run_finding_text.h"

namespace torchblame::detail {
namespace {

using enum FindingForm;

constexpr std::size_t kNamesInPhrase = 2;
constexpr std::size_t kMaxListedOwners = 8;

// "fc.weight", "fc.weight and fc.bias", or "a.weight, a.bias and 4 more weights".
std::string weights_phrase(const FindingFacts& finding) {
  const auto names =
      std::span(finding.weights).first(std::min(finding.weights.size(), kNamesInPhrase));
  const std::int64_t others = finding.weight_count - std::ssize(names);
  if (names.empty() && others == 1) return "a weight of shape " + list_text(finding.first_shape);
  if (names.empty()) return counted(others, "weight");
  if (others > 0)
    return fmt::format("{} and {}", fmt::join(names, ", "), counted(others, "more weight"));
  return fmt::format("{}", fmt::join(names, " and "));
}

std::string by_number(const FindingFacts& finding, std::string_view one, std::string_view many) {
  return std::string(finding.weight_count == 1 ? one : many);
}

std::string not_learning(const FindingFacts& finding) {
  return weights_phrase(finding) + by_number(finding, " does not learn", " do not learn");
}

// Completes "In 16 steps, ", with "it" or "they" for the weights.
void note_steps(Draft& draft, const FindingFacts& finding, std::string_view what) {
  draft.notes.push_back(fmt::format("In {}, {} {}.", counted(finding.steps, "optimizer step"),
                                    by_number(finding, "it", "they"), what));
}

// This is left out if the names in the message already show all the modules.
void note_owners(Draft& draft, const FindingFacts& finding) {
  std::vector<std::string> owners;
  bool says_more = false;
  for (std::size_t i = 0; i < finding.weights.size(); ++i) {
    const std::string& name = finding.weights[i];
    std::string owner = module_text(name.substr(0, name.rfind('.')));
    if (std::ranges::count(owners, owner) > 0) continue;
    owners.push_back(std::move(owner));
    says_more |= i >= kNamesInPhrase;
  }
  if (!says_more) return;
  const bool is_whole =
      owners.size() <= kMaxListedOwners && std::ssize(finding.weights) == finding.weight_count;
  owners.resize(std::min(owners.size(), kMaxListedOwners));
  draft.notes.push_back(fmt::format("The weights are those of {}{}.", fmt::join(owners, ", "),
                                    is_whole ? "" : " and others"));
}

std::string shape_text(const TensorFacts& tensor) {
  return list_text(tensor.shape);
}

void word_cut(Draft& draft, const FindingFacts& finding, const CutFacts& cut) {
  if (finding.form == NumPy) {
    draft.label = "the value left its graph here, for NumPy";
    draft.help.emplace_back("compute this with torch's ops, as NumPy has no gradients");
  } else if (finding.form == Copy) {
    draft.label = "this copies the values, and not their graph";
    draft.help.emplace_back("use the tensor itself, or clone() it, or convert it with to()");
  } else if (finding.form == Implicit) {
    draft.label = "this gives the values without their graph";
    draft.help.emplace_back("compute with the tensors themselves");
  } else {
    draft.label = cut_label(cut);
    draft.help.push_back(cut_help(cut));
  }
}

void word_dead_term(Draft& draft, const FindingFacts& finding, const Evidence& evidence) {
  draft.message = "a term of the loss has no gradient, so it trains nothing";
  word_cut(draft, finding, evidence.cuts.at(0));
  draft.notes.push_back(
      fmt::format("In {}, the term was computed from {}, and entered the loss as a constant.",
                  counted(finding.steps, "step"), weights_phrase(finding)));
}

void word_revived(Draft& draft, const FindingFacts& finding, const Evidence& evidence) {
  const char* subject = finding.is_term ? "a term of the loss" : "the loss";
  draft.message = fmt::format("{} is cut off from the weights, so it trains nothing", subject);
  if (evidence.cuts.empty()) {
    draft.label = "this has no graph, and was given requires_grad afterwards";
    draft.help.emplace_back("compute the loss from weights that require grad, with torch's ops");
  } else {
    word_cut(draft, finding, evidence.cuts[0]);
  }
  draft.help.emplace_back(
      "take out the requires_grad=True that follows: it only hides torch's error, and brings no "
      "graph back");
  const std::string steps = counted(finding.steps, "step");
  draft.notes.push_back(
      finding.is_term
          ? fmt::format("In {}, the term's gradient ended at a new tensor, and never reached {}.",
                        steps, weights_phrase(finding))
          : fmt::format("In {}, backward() ran, and the optimizer found no gradient for {}.", steps,
                        weights_phrase(finding)));
}

void word_cut_weight(Draft& draft, const FindingFacts& finding, const Evidence& evidence) {
  draft.message = not_learning(finding) + ": the way to the loss is cut";
  if (finding.form == Threshold) {
    draft.label = cut_label(evidence.cuts.at(0));
    draft.help.emplace_back(
        "use a soft form such as sigmoid or softmax, or pass the gradient straight through with "
        "hard + (soft - soft.detach())");
  } else {
    word_cut(draft, finding, evidence.cuts.at(0));
  }
  note_steps(draft, finding, "had no gradient, although the loss depends on the result");
}

void word_checkpoint(Draft& draft, const FindingFacts& finding) {
  draft.message = not_learning(finding) + ": checkpointing runs without a graph";
  draft.label = "no input requires grad, so reentrant checkpointing keeps no graph of this call";
  note_steps(draft, finding, "had no gradient, although the loss depends on the result");
  draft.help.emplace_back(
      "pass use_reentrant=False to checkpoint(), or call requires_grad_() on its input");
}

void word_unregistered(Draft& draft, const FindingFacts& finding) {
  note_steps(draft, finding, "had gradients, but no optimizer, and did not change");
  if (finding.holder_type == "Tensor") {
    draft.message = not_learning(finding) +
                    ": it is a converted copy of a parameter, and so no parameter itself";
    draft.label = "the parameter was made here";
    draft.help.emplace_back(
        "convert the tensor inside nn.Parameter(...), or convert the whole module");
    return;
  }
  draft.message = fmt::format("{}: {} is a plain {}, which parameters() does not look into",
                              not_learning(finding), finding.holder, finding.holder_type);
  draft.label = by_number(finding, "it was made here", "they were made here");
  draft.help.push_back(
      fmt::format("make {0} an nn.Module{1}, or for bare parameters an nn.Parameter{1}",
                  finding.holder, finding.holder_type == "dict" ? "Dict" : "List"));
}

void word_frozen(Draft& draft, const FindingFacts& finding) {
  draft.message = not_learning(finding) + ": the optimizer holds only frozen weights";
  draft.label =
      finding.form == Frozen
          ? "this was the last line to set requires_grad to False on the optimizer's weights"
          : "no weight of this optimizer requires grad";
  note_steps(draft, finding, "had gradients, but no optimizer");
  draft.help.emplace_back(
      "unfreeze the weights that are to be trained, and give those to the optimizer");
}

void word_stale(Draft& draft, const FindingFacts& finding) {
  if (finding.form == Frozen || finding.form == FrozenUnseen) return word_frozen(draft, finding);
  draft.message = not_learning(finding) + ": the optimizer holds other tensors";
  if (finding.form == Twin) {
    draft.label = "this optimizer was given the same weights as another";
    note_steps(draft, finding, "had gradients, but no optimizer");
    draft.help.emplace_back("give this optimizer the weights that it is meant to train");
    return;
  }
  if (finding.form == Assignment) {
    draft.label = "this replaced weights that the optimizer had been given";
    note_steps(draft, finding, "had gradients, but no optimizer");
    draft.help.emplace_back(
        "build the optimizer after this line; to change only the values, write them in place "
        "under torch.no_grad()");
    return;
  }
  draft.label = finding.form == Weights
                    ? "the weights that are used were made here, after the optimizer"
                    : "this optimizer was not given the weights that are used";
  note_steps(draft, finding, "had gradients, while the optimizer found none for its own weights");
  draft.help.emplace_back("build the optimizer last, from the model that computes the loss");
}

void word_cleared_early(Draft& draft, const FindingFacts& finding) {
  draft.message = not_learning(finding) + ": the gradients are cleared before the step";
  draft.label = "this runs between backward() and step()";
  note_steps(draft, finding, "got gradients from backward(), and had none left at the step");
  draft.help.emplace_back("call zero_grad() before backward(), or after step()");
}

void word_never_cleared(Draft& draft, const FindingFacts& finding) {
  draft.message =
      fmt::format("the {} of {} {} never cleared", by_number(finding, "gradient", "gradients"),
                  weights_phrase(finding), by_number(finding, "is", "are"));
  if (finding.form == Closure) {
    draft.label = "each call of the closure adds to the gradients of the call before";
    draft.notes.push_back(fmt::format("That was seen in {} of the closure in a row.",
                                      counted(finding.steps, "call")));
    draft.help.emplace_back("call zero_grad() inside the closure, before backward()");
    return;
  }
  draft.label = "each step uses the sum of all earlier gradients";
  draft.notes.push_back(
      fmt::format("In {} in a row, backward() added to a gradient that the step before had used.",
                  counted(finding.steps, "step")));
  draft.help.emplace_back("call zero_grad() on this optimizer after each step");
}

void word_flat(Draft& draft, const FindingFacts& finding, const Called& called) {
  const bool is_loss = called.function == "cross_entropy";
  draft.message = fmt::format("{}: no gradient passes {}", not_learning(finding),
                              is_loss ? called.function : finding.op);
  note_steps(draft, finding,
             "reached the loss only through ops whose result does not vary with "
             "a small change");
  if (finding.tensors.empty()) {
    draft.label = fmt::format("the gradient of {} is 0", finding.op);
    draft.help.push_back(fmt::format(
        "pass the gradient straight through, with x + (x.{}() - x).detach()", finding.op));
    return;
  }
  draft.label = fmt::format("this normalises {} over a dimension of size 1, which gives a constant",
                            shape_text(finding.tensors[0]));
  draft.help.emplace_back(is_loss ? "for a single score, use binary_cross_entropy_with_logits"
                                  : "normalise over the dimension that has the choices, before "
                                    "picking one; for a single score, "
                                    "use sigmoid");
}

void word_rounding(Draft& draft, const FindingFacts& finding) {
  draft.message = fmt::format("{}: {} rounds each update away", not_learning(finding),
                              finding.tensors.at(0).dtype);
  draft.label = fmt::format("this steps at a rate of {}", number_text(finding.rate.value()));
  note_steps(draft, finding, "had gradients that were not 0, and kept every bit");
  draft.help.emplace_back(
      "keep these weights in float32 and compute under torch.autocast, or use an optimizer with "
      "Kahan summation or stochastic rounding");
}

void word_zero_rate(Draft& draft, const FindingFacts& finding) {
  draft.message = not_learning(finding) + ": the learning rate is 0";
  note_steps(draft, finding, "had gradients, and no group with gradients had a rate above 0");
  if (finding.form == Unstepped) {
    draft.label = "this scheduler has set the rate, and has not been stepped since";
    draft.help.emplace_back("call the scheduler's step() after each step of the optimizer");
  } else if (finding.form == Scheduled) {
    draft.label = "this was the scheduler's latest step";
    draft.help.emplace_back(
        "give the schedule its length in the unit in which you step it, batches or epochs");
  } else {
    draft.label = "this steps at a rate of 0";
    draft.help.emplace_back("check what sets lr in the optimizer's param_groups");
  }
}

void word_broadcast(Draft& draft, const FindingFacts& finding) {
  const std::vector<TensorFacts>& tensors = finding.tensors;
  draft.message = "the loss pairs every sample with every other";
  draft.label = fmt::format("{} and {} broadcast to {}", shape_text(tensors.at(0)),
                            shape_text(tensors.at(1)), shape_text(tensors.at(2)));
  draft.notes.emplace_back(
      "Only elementwise ops and a sum or mean over all pairs lead from here to the loss.");
  draft.help.emplace_back(std::abs(std::ssize(tensors[0].shape) - std::ssize(tensors[1].shape)) > 1
                              ? "give both the same shape, with flatten() or view()"
                              : "give both the same shape, with squeeze(1) or unsqueeze(1)");
}

void word_squashed(Draft& draft, const FindingFacts& finding) {
  draft.label = "this turns scores into probabilities";
  if (finding.next_op == "nll_loss") {
    draft.message = "nll_loss gets probabilities, but takes their logarithms";
    draft.help.emplace_back("use log_softmax here");
    return;
  }
  draft.message = fmt::format("{} is applied twice, which flattens the gradients", finding.op);
  draft.help.push_back(
      fmt::format("give the loss the raw scores, and apply {} only where you predict", finding.op));
}

void word_bypass(Draft& draft, const FindingFacts& finding) {
  draft.message = fmt::format(
      "the {} ranks train apart, as DistributedDataParallel does not see the forward pass",
      finding.ranks);
  draft.label = "this calls the module inside the wrapper";
  draft.notes.push_back(
      fmt::format("In each of {}, the ranks exchanged fewer values than the gradients of {} have.",
                  counted(finding.steps, "optimizer step"), weights_phrase(finding)));
  draft.help.emplace_back(
      "call the wrapper itself, and let the module's forward() do this work; only then are "
      "gradients averaged");
}

const char* exit_text(FindingForm form) {
  if (form == Item) return "as a Python number";
  if (form == NumPy) return "for NumPy";
  return form == List ? "in a list" : "in a saved file";
}

void word_escape(Draft& draft, const FindingFacts& finding, const Diagnosis& diagnosis) {
  draft.message = fmt::format("a NaN has left torch {}, from {}", exit_text(finding.form),
                              birth_phrase(diagnosis.evidence.birth.value()));
  word_birth(draft, diagnosis);
  word_samples(draft, diagnosis);
  draft.notes.emplace_back("The program was not seen to test it for NaN.");
}

void word_by_code(Draft& draft, const FindingFacts& finding, const Diagnosis& diagnosis) {
  switch (finding.code) {
    case FindingCode::DeadLossTerm:
      return word_dead_term(draft, finding, diagnosis.evidence);
    case FindingCode::RevivedLoss:
      return word_revived(draft, finding, diagnosis.evidence);
    case FindingCode::CutWeight:
      return word_cut_weight(draft, finding, diagnosis.evidence);
    case FindingCode::CutByCheckpoint:
      return word_checkpoint(draft, finding);
    case FindingCode::UnregisteredParameter:
      return word_unregistered(draft, finding);
    case FindingCode::StaleOptimizer:
      return word_stale(draft, finding);
    case FindingCode::ClearedEarly:
      return word_cleared_early(draft, finding);
    case FindingCode::NeverCleared:
      return word_never_cleared(draft, finding);
    case FindingCode::FlatOp:
      return word_flat(draft, finding, diagnosis.evidence.called);
    case FindingCode::LostToRounding:
      return word_rounding(draft, finding);
    case FindingCode::ZeroRate:
      return word_zero_rate(draft, finding);
    case FindingCode::Broadcast:
      return word_broadcast(draft, finding);
    case FindingCode::SquashedTwice:
      return word_squashed(draft, finding);
    case FindingCode::DdpBypassed:
      return word_bypass(draft, finding);
    case FindingCode::EscapedNan:
      return word_escape(draft, finding, diagnosis);
    case FindingCode::Diverging:
      return word_diverging(draft, finding, diagnosis.evidence);
    case FindingCode::RanksDrift:
      return word_drift(draft, finding, diagnosis.blame, weights_phrase(finding));
    case FindingCode::WrongMode:
      return word_wrong_mode(draft, finding);
    case FindingCode::RepeatedData:
      return word_repeated_data(draft, finding);
  }
}

}  // namespace

void word_finding(Draft& draft, const Diagnosis& diagnosis) {
  const FindingFacts& finding = diagnosis.evidence.finding.value();
  const std::string code = code_text(finding.code);
  word_by_code(draft, finding, diagnosis);
  note_owners(draft, finding);
  draft.message += fmt::format("{} [{}]", position_text(diagnosis.blame), code);
  if (!finding.unknown_code.empty()) {
    draft.notes.push_back(fmt::format("The comment does not silence this: {}.",
                                      unknown_code_text(finding.unknown_code)));
  }
  draft.help.push_back(
      diagnosis.blame.source && diagnosis.evidence.called.library.empty()
          ? fmt::format("if this is intended, end that line with # torchblame: ignore[{}]", code)
          : fmt::format("if this is intended, pass --ignore {0} (ignore=[\"{0}\"])", code));
}

std::string effect_label(const FindingFacts& finding) {
  switch (finding.code) {
    case FindingCode::DeadLossTerm:
      return "the term joins the loss here";
    case FindingCode::CutWeight:
      return "the value comes back into a graph here";
    case FindingCode::StaleOptimizer:
      return finding.form == Twin ? "the other optimizer was built here"
                                  : "the optimizer was built here";
    case FindingCode::WrongMode:
      return finding.form == LeftInEval ? "the optimizer steps here" : "eval() was called here";
    case FindingCode::SquashedTwice:
      return finding.next_op + " gets the probabilities here";
    case FindingCode::EscapedNan:
      return fmt::format("it left here, {}", exit_text(finding.form));
    default:
      return "the optimizer steps here";
  }
}

}  // namespace torchblame::detail
