#include "exceptions/wording/growth_text.h"

#include <fmt/format.h>

#include "exceptions/report/text.h"
#include "exceptions/wording/tensor_text.h"

namespace torchblame::detail {
namespace {

std::string growth_text(const WeightGrowth& growth) {
  const std::string name = name_or(growth.name, "one with no name");
  const std::string sizes =
      fmt::format("from about {} to {}", number_text(growth.from), number_text(growth.to));
  const std::string since =
      growth.since ? fmt::format(" since backward call {}", *growth.since) : "";
  if (growth.grown == 1) {
    return fmt::format("The run is diverging: {} has grown {}{}.",
                       growth.name ? name : "one weight", sizes, since);
  }
  return fmt::format("The run is diverging: {} of {} weights have grown{}. {} {}, {}.",
                     growth.grown, growth.total, since,
                     growth.has_grown_first ? "The first was" : "Among the first was", name, sizes);
}

std::string call_with_samples(const Spike& spike) {
  const std::string call = fmt::format("backward call {}", spike.backward_call);
  return spike.samples.empty()
             ? call
             : call + ", on " + samples_text(spike.samples, spike.unlisted_samples);
}

std::string growth_help(const WeightGrowth& growth) {
  switch (growth.trigger) {
    case Trigger::Rate:
      return fmt::format("the optimizer's steps made them grow, so lower the learning rate from {}",
                         number_text(growth.then));
    case Trigger::RaisedRate:
      return fmt::format(
          "they began to grow once the learning rate had risen from {} to {}, so lower the "
          "learning rate",
          number_text(growth.usual), number_text(growth.then));
    case Trigger::Spike:
      return fmt::format(
          "it began with a gradient of about {} where {} was usual, so look at the batch of "
          "backward call {}, or clip the gradients",
          number_text(growth.then), number_text(growth.usual), growth.since.value());
    case Trigger::Unknown:
      break;
  }
  return "look at what updates the weights, and at the size of its steps";
}

}  // namespace

void word_spike(Draft& draft, const Evidence& evidence) {
  const auto& spike = evidence.spike;
  // A report on a rise that lasts has told of its beginning.
  const bool is_told =
      spike &&
      ((evidence.explosion && spike->backward_call >= evidence.explosion->onset.backward_call) ||
       (evidence.divergence &&
        spike->backward_call >= evidence.backward_calls - evidence.divergence->steps_ago));
  if (spike && !is_told)
    draft.notes.push_back(fmt::format(
        "The run's largest spike was a loss of {} where {} was usual, in {}.",
        number_text(spike->loss), number_text(spike->usual), call_with_samples(*spike)));
}

void word_explosion(Draft& draft, const Evidence& evidence) {
  const auto& [onset, peak, calls] = evidence.explosion.value();
  const WeightGrowth& growth = evidence.growth.value();
  draft.message = fmt::format("the loss has exploded from {} to {}, and has not come back",
                              number_text(onset.usual), number_text(peak));
  draft.notes.push_back(fmt::format("It began in {}, and has lasted for {}.",
                                    call_with_samples(onset), counted(calls, "call")));
  draft.notes.push_back(growth_text(growth));
  draft.help.push_back(growth_help(growth));
}

void word_growth(Draft& draft, const Evidence& evidence) {
  if (!evidence.growth) return;
  draft.notes.push_back(growth_text(*evidence.growth));
  // Large weights can spoil a value that is computed, but neither a loaded one nor a shape.
  const bool is_about_values =
      evidence.birth
          ? evidence.birth->way == BirthWay::Computed || evidence.birth->way == BirthWay::Candidate
          : !evidence.offenders.empty() && evidence.offenders[0].property == Property::Value &&
                evidence.offenders[0].tensor.largest > 0;
  if (is_about_values)
    draft.help = {"the weights grew before this line failed; " + growth_help(*evidence.growth)};
  // No op is at fault, as when `math.exp(loss)` overflows, so the growth is all there is to mend.
  if (evidence.error && !evidence.birth && !evidence.failed_op && draft.help.empty())
    draft.help.push_back(growth_help(*evidence.growth));
}

}  // namespace torchblame::detail
