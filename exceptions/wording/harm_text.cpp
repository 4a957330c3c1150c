#include "exceptions/wording/harm_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "exceptions/report/text.h"
#include "exceptions/wording/birth_text.h"
#include "exceptions/wording/call_text.h"
#include "exceptions/wording/growth_text.h"
#include "exceptions/wording/tensor_text.h"

namespace torchblame::detail {
namespace {

const char* subject_text(Harmed subject) {
  static constexpr std::array kSubjects{
      "the loss",      "the gradient", "the result of grad()", "the checked tensor",
      "the parameter", "the buffer",   "the optimizer state"};
  return kSubjects.at(static_cast<std::size_t>(subject));
}

// "the gradient of fc.weight is NaN".
std::string harm_phrase(const HarmFacts& harm) {
  const char* joint = harm.subject == Harmed::Gradient ? " of " : " ";
  return fmt::format("{}{} {} {}", subject_text(harm.subject),
                     harm.name ? joint + path_text(*harm.name) : "",
                     harm.has_changed ? "was" : "is", kinds_text(harm.kinds));
}

void word_lost_fault(Draft& draft, const HarmFacts& harm, const Rerun& rerun) {
  draft.message = harm_phrase(harm) + ", but the replay did not reproduce it";
  draft.notes.push_back(fmt::format(
      "The fault did not recur: the rerun {}.",
      rerun.error ? fmt::format("raised {} before it got there", *rerun.error) : "was healthy"));
  draft.help.emplace_back(
      "it may come from compiled kernels, from state that the first run changed, or from a "
      "generator of your own; run under torchblame.detect_anomaly() to catch it as it happens");
}

std::string weights_text(const WeightsState& weights, bool have_grown) {
  if (weights.damaged > 0) {
    return fmt::format("The weights are damaged: {} of {} tensors, {} {}.", weights.damaged,
                       weights.total, weights.damaged == 1 ? "namely" : "among them",
                       name_or(weights.first_damaged, "one with no name"));
  }
  if (weights.infinite > 0) {
    return fmt::format("No weight is NaN, but {} of {} tensors {} an Inf that no watched op made.",
                       weights.infinite, weights.total, weights.infinite == 1 ? "holds" : "hold");
  }
  if (have_grown || weights.largest > kAbsurdSize) {
    return fmt::format("The weights are finite, but as large as {}{}.",
                       number_text(weights.largest),
                       have_grown ? ": go back to a checkpoint from before they grew" : "");
  }
  if (weights.unreadable == 0) return "The weights are intact.";
  return fmt::format("{} of the weights could not be read; the others are intact.",
                     weights.unreadable);
}

std::string gradients_text(const GradientsState& gradients) {
  if (!gradients.are_computed) return "No gradient has been computed from this loss yet.";
  if (gradients.total == 1) return "The gradient is not usable until it is cleared.";
  const std::string which =
      gradients.total == 0 ? "The" : fmt::format("{} of {}", gradients.spoiled, gradients.total);
  const bool is_one = gradients.spoiled == 1;
  return fmt::format("{} gradients {} not usable until zero_grad() clears {}.", which,
                     is_one ? "is" : "are", is_one ? "it" : "them");
}

std::string lasting_damage_text(const HarmFacts& harm) {
  const std::string count = counted(harm.damaged_tensors, "tensor");
  if (harm.subject == Harmed::Buffer) {
    const bool is_saved = harm.name && harm.name->is_in_checkpoints;
    return fmt::format("The buffer keeps the value until something overwrites it{}.",
                       is_saved ? ", and a checkpoint that is saved now has it too" : "");
  }
  if (harm.is_first_write) {
    return fmt::format("This weight is damaged, and others may follow{}.",
                       harm.has_stepped ? ": restore a checkpoint" : "");
  }
  return fmt::format(
      "{} damaged, in {}{}.",
      harm.subject == Harmed::Parameter ? "The weights are" : "The optimizer's state is", count,
      harm.has_stepped ? ": restore a checkpoint" : "");
}

// The result is null for an alarm that was not forgiven.
const char* pardon_text(Outcome outcome) {
  switch (outcome) {
    case Outcome::Replaced:
      return "the program has replaced the bad values";
    case Outcome::Withheld:
      return "the program has looked at the bad value, and no op has written it to a weight";
    case Outcome::SkippedByScaler:
      return "GradScaler has skipped the step";
    case Outcome::LeftFinite:
      return "the optimizer's step has left weights and state finite";
    case Outcome::MovedOn:
      return "no op has written the bad value to a weight, and a later call was healthy";
    case Outcome::TestedAndKept:
      return "the program has looked at the bad value, although an update has put it into a "
             "tensor that was made from a weight";
    case Outcome::EmptyBatch:
      return "the batch had no rows, and the gradients are finite";
    case Outcome::SentAway:
      return "this rank has sent the bad values to another rank's shard, and its own is finite";
    default:
      return nullptr;
  }
}

void word_ways_on(Draft& draft, const HarmFacts& harm) {
  if (harm.skips && harm.skips->allowed == 0 && harm.subject != Harmed::Loss) {
    draft.help.emplace_back(
        "if your loop deals with bad steps itself, pass max_skips=\"auto\" (--max-skips auto)");
  }
  if (harm.subject == Harmed::Buffer && harm.writer.family == Family::ChannelNorm) {
    draft.help.emplace_back(
        "the layer's mean and variance come from the same values; reset_running_stats() resets "
        "both");
  }
}

// Says what state the run is in, and how it may go on.
void word_aftermath(Draft& draft, const HarmFacts& harm, bool have_weights_grown) {
  if (harm.skips && harm.skips->is_tolerated) {
    draft.notes.push_back(fmt::format("Tolerated, as max_skips is {}.", harm.skips->allowed));
    return;
  }
  if (const char* pardon = harm.outcome ? pardon_text(*harm.outcome) : nullptr) {
    draft.notes.push_back(
        fmt::format("The run goes on, as {}. This line will not be logged again.", pardon));
    return;
  }
  std::vector<std::string> state;
  if (harm.outcome == Outcome::NeverRecovered) {
    state.push_back(
        fmt::format("The run has not recovered in {} bad calls in a row.", harm.bad_calls));
  }
  if (harm.outcome == Outcome::End)
    state.emplace_back(
        "This is raised only now, as the program was not seen to deal with it by the end.");
  if (harm.outcome == Outcome::Rebound) {
    state.emplace_back("An update has put the value into a new tensor in the place of a weight.");
  }
  if (harm.weights) state.push_back(weights_text(*harm.weights, have_weights_grown));
  if (harm.gradients) state.push_back(gradients_text(*harm.gradients));
  if (harm.damaged_tensors > 0) state.push_back(lasting_damage_text(harm));
  if (harm.checked)
    state.push_back(fmt::format("The checked tensor: {}.", tensor_text(*harm.checked)));
  if (harm.hopeless_scaled_steps) {
    state.push_back(fmt::format("GradScaler has met {} bad steps in a row and cannot recover.",
                                *harm.hopeless_scaled_steps));
  }
  if (harm.skips && harm.skips->in_a_row > 0) {
    state.push_back(fmt::format("This is bad step {} in a row, and max_skips is {}.",
                                harm.skips->in_a_row, harm.skips->allowed));
  }
  if (!state.empty()) draft.notes.push_back(fmt::format("{}", fmt::join(state, " ")));
  word_ways_on(draft, harm);
}

}  // namespace

void word_non_finite(Draft& draft, const Diagnosis& diagnosis) {
  const Evidence& evidence = diagnosis.evidence;
  const HarmFacts& harm = evidence.harm.value();
  if (evidence.rerun && !evidence.rerun->has_reproduced) {
    word_lost_fault(draft, harm, *evidence.rerun);
  } else {
    draft.message =
        fmt::format("{}, from {}{}", harm_phrase(harm), birth_phrase(evidence.birth.value()),
                    position_text(diagnosis.blame));
    if (diagnosis.is_remote()) return;  // One line will do, since the rank at fault has the rest.
    word_birth(draft, diagnosis);
    word_samples(draft, diagnosis);
    if (const auto& moment = evidence.birth->moment)
      draft.notes.push_back(fmt::format("Born {}.", moment_text(*moment)));
    word_growth(draft, evidence);
    // The sizes of sharded weights have no history.
    if (!evidence.growth && evidence.divergence && harm.weights &&
        harm.weights->largest > kAbsurdSize && evidence.birth->way == BirthWay::Computed) {
      draft.help = {
          "the loss had risen before this line failed, and the weights are huge; lower the "
          "learning rate, or clip the gradients"};
    }
    word_aftermath(draft, harm, evidence.growth.has_value());
    if (evidence.rerun)
      draft.notes.emplace_back("Found by running the step again, uncompiled and watched.");
  }
  if (evidence.rerun && evidence.rerun->had_changed_weights) {
    draft.notes.emplace_back(
        "The step had already changed the weights before the alarm, so the rerun started from "
        "other values.");
  }
}

std::string harm_label(const HarmFacts& harm) {
  switch (harm.found_at) {
    case FoundAt::BackwardEntry:
      return "the loss reached backward()";
    case FoundAt::Accumulation:
      return "backward() put it into a gradient";
    case FoundAt::GradReturn:
      return "grad() returned it";
    case FoundAt::OptimizerEntry:
      return "the optimizer was about to use it";
    case FoundAt::Check:
      return "it reached check_finite()";
    case FoundAt::StepReturn:
      return "the step returned it";
    case FoundAt::Audit:
      return fmt::format("{} was found to be bad here", subject_text(harm.subject));
    case FoundAt::Write:
      break;
  }
  return fmt::format("{} wrote it into {}", function_text(harm.writer), subject_text(harm.subject));
}

std::string deadline_label(const HarmFacts& harm) {
  if (harm.outcome != Outcome::ReachedOptimizer) return "the next backward pass began here";
  return harm.gradients ? "the optimizer was about to use it"
                        : "the optimizer was about to step all the same";
}

}  // namespace torchblame::detail
