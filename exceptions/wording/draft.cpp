#include "exceptions/wording/draft.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <span>

#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxSamplesShown = 8;

}  // namespace

std::string position_text(const Blame& blame) {
  std::vector<std::string> parts;
  if (blame.rank) parts.push_back(fmt::format("rank {}", *blame.rank));
  if (blame.step) parts.push_back(fmt::format("step {}", *blame.step));
  return parts.empty() ? "" : fmt::format(" ({})", fmt::join(parts, ", "));
}

std::string location_text(const Place& place) {
  const std::string path = place.file.value_or("");
  const std::string_view name = std::string_view(path).substr(path.rfind('/') + 1);
  return fmt::format("{}:{}", path_in_package(path).value_or(name), place.line.value_or(0));
}

// A program may update its weights without any optimizer of torch's, so no step seen is not none.
std::string moment_text(const Moment& moment) {
  std::string call = fmt::format("{} backward call {}", moment.in_backward ? "in" : "after",
                                 moment.backward_calls);
  if (moment.optimizer_steps == 0) return call;
  return fmt::format("{}, with {} done", call, counted(moment.optimizer_steps, "optimizer step"));
}

void word_missing_trace(Draft& draft) {
  draft.notes.emplace_back(
      "There is no forward information for this node: it was made while watching was off.");
  draft.help.emplace_back("run the forward pass inside torchblame.detect_anomaly() to get it");
}

std::string samples_text(std::span<const std::string> samples, std::int64_t unlisted) {
  const std::size_t shown = std::min(samples.size(), kMaxSamplesShown);
  const std::int64_t more = static_cast<std::int64_t>(samples.size() - shown) + unlisted;
  return fmt::format("dataset {} {}{}", samples.size() == 1 ? "index" : "indices",
                     fmt::join(samples.first(shown), ", "),
                     more > 0 ? fmt::format(" and {} more", more) : "");
}

void word_samples(Draft& draft, const Diagnosis& diagnosis, std::int64_t unlisted) {
  static constexpr std::array kLeads{"From the data at", "The batch held",
                                     "If rows are samples, that is", "While loading"};
  const std::span<const std::string> samples = diagnosis.samples;
  const auto basis = diagnosis.evidence.sample_basis;
  if (samples.empty() || !basis) return;
  // Weights that have grown spoil any batch.
  if (diagnosis.evidence.growth && diagnosis.evidence.birth && basis != SampleBasis::Data &&
      diagnosis.evidence.birth->way == BirthWay::Computed)
    return;
  draft.notes.push_back(fmt::format("{} {}.", kLeads.at(static_cast<std::size_t>(*basis)),
                                    samples_text(samples, unlisted)));
}

}  // namespace torchblame::detail
