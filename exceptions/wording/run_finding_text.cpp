#include "exceptions/wording/run_finding_text.h"

#include <fmt/format.h>

#include "exceptions/report/text.h"
#include "exceptions/wording/growth_text.h"

namespace torchblame::detail {

void word_diverging(Draft& draft, const FindingFacts& finding, const Evidence& evidence) {
  word_explosion(draft, evidence);
  if (finding.form == FindingForm::Construction) {
    draft.label = "the optimizer was given its rate here";
  } else if (finding.form == FindingForm::Scheduled) {
    draft.label = "this was the scheduler's latest step";
  } else {
    draft.label = "the optimizer steps here, and may be innocent";
  }
}

void word_drift(Draft& draft, const FindingFacts& finding, const Blame& blame,
                const std::string& weights) {
  const std::int64_t other = finding.other_rank.value();
  draft.message = fmt::format("the ranks drift apart: ranks {} and {} differ in {}",
                              std::min(blame.rank.value_or(0), other),
                              std::max(blame.rank.value_or(0), other), weights);
  draft.notes.push_back(fmt::format(
      "They were equal {}, and differed after {}.",
      finding.last_good_step == 0 ? "at the start"
                                  : "after " + counted(finding.last_good_step, "optimizer step"),
      counted(finding.steps, "step")));
  if (finding.form == FindingForm::Moved) {
    draft.label =
        "this has cast or moved the weights after DistributedDataParallel had wrapped them";
    draft.notes.emplace_back(
        "Meanwhile the backward passes did not exchange their gradients in each step.");
    draft.help.emplace_back("cast and move the model before you wrap it");
  } else if (finding.form == FindingForm::Rewritten) {
    draft.label = fmt::format(
        "this has written to the averaged gradients, and no line did on rank {}", other);
    draft.help.emplace_back("do the same on every rank");
  } else if (finding.form == FindingForm::Rates || finding.form == FindingForm::Scheduled) {
    draft.label = fmt::format(
        "{} {}, and rank {} had {}",
        finding.form == FindingForm::Rates ? "this stepped at a rate of"
                                           : "with this scheduler the rate was",
        number_text(finding.rate.value()), other, number_text(finding.other_rate.value()));
    draft.help.emplace_back("step the scheduler on every rank, and give it the same metric on all");
  } else {
    draft.label = "the optimizer steps here, and may be innocent";
    draft.notes.emplace_back("Gradients were exchanged in each of those steps.");
    draft.help.emplace_back(
        "look for what only some ranks do to weights or gradients, and then at the hook for "
        "communication, the link and the devices");
  }
}

void word_wrong_mode(Draft& draft, const FindingFacts& finding) {
  if (finding.form == FindingForm::LeftInEval) {
    draft.message = "training goes on in evaluation mode";
    draft.label = "no train() has followed this";
    draft.notes.push_back(fmt::format(
        "The model then ran without gradients, and has been trained in {} since. Its {} behaves "
        "otherwise in this mode.",
        counted(finding.steps, "optimizer step"), finding.holder_type));
    draft.help.emplace_back("call train() on the model after the validation");
  } else if (finding.form == FindingForm::DropoutInEval) {
    draft.message = "dropout is active in evaluation mode";
    draft.label = "this has dropped values at random";
    draft.help.emplace_back(finding.op == "dropout_p"
                                ? "pass dropout_p=p if self.training else 0.0"
                                : "pass training=self.training, or use nn.Dropout");
  } else {
    draft.message = "the model is evaluated in training mode";
    draft.label = "this has undone an eval() under which the model had not run";
    draft.notes.emplace_back(
        "The model then ran with dropout and without gradients, and was not trained.");
    draft.help.emplace_back("call train() only after the validation");
  }
}

void word_repeated_data(Draft& draft, const FindingFacts& finding) {
  if (finding.form == FindingForm::SameOrder) {
    draft.message = "each epoch has the same order";
    draft.label =
        "this has gone through a DistributedSampler that shuffles, twice with one seed and epoch";
    draft.help.emplace_back("call the sampler's set_epoch(epoch) before each epoch");
    return;
  }
  draft.message = "the loader's workers draw the same random numbers";
  draft.label = "these samples are made with " + finding.holder;
  draft.notes.emplace_back(
      "Two workers began with the same state of that generator, and both drew from it.");
  draft.help.emplace_back("seed it in each worker from torch.utils.data.get_worker_info().seed");
}

}  // namespace torchblame::detail
