#include "anomaly/findings/describe.h"

#include <algorithm>
#include <utility>

#include "anomaly/explain/locate.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/graph/trail.h"

namespace torchblame::detail {

Diagnosis start_finding(FindingFacts facts, Frames stack, std::span<const WeightPtr> weights) {
  Diagnosis finding = start_diagnosis(ReportKind::Finding);
  blame_running_line(finding, stack);
  if (!weights.empty()) {
    facts.weight_count = std::ssize(weights);
    facts.first_shape = weights.front()->view.sizes().vec();
  }
  for (const WeightPtr& weight : weights.first(std::min(weights.size(), kMaxNamedWeights))) {
    // Weights that share one storage would all get the name of the first.
    const auto name =
        weight->view.region().begin == 0 ? name_of(weight->view.storage()) : std::nullopt;
    if (name) facts.weights.push_back(name->path);
  }
  finding.evidence.finding = std::move(facts);
  return finding;
}

void relate_effect(Diagnosis& finding, const Trace& line) {
  Place place = place_of(line.resolve());
  if (place.file != finding.blame.file || place.line != finding.blame.line)
    finding.relate(Relation::Effect, std::move(place));
}

void add_cut(Diagnosis& finding, const Value& cut) {
  if (cut.op != nullptr) finding.blame.op = cut.op->name;
  finding.evidence.cuts = {
      {.kind = cut.cut.value(),
       .op = cut.op != nullptr ? cut.op->stem : "",
       .has_line = true,
       .in_checkpoint = cut.is_under_grad && has_role(lines_of(cut.trace), Role::Checkpoint)}};
}

bool is_method_of(const StackFrame& frame, const Classes& classes) {
  return std::ranges::any_of(
      classes, [&](const std::string& name) { return frame.function.starts_with(name + "."); });
}

std::optional<Program::Construction> birth_of(const Weight& weight) {
  if (auto construction = program().construction_of(weight.storage())) return construction;
  const at::Tensor tensor = weight.view.lock();
  Graph graph;
  const Value* root = tensor.defined() ? root_of(graph.read_of(seen_now(tensor))) : nullptr;
  if (root == nullptr) return std::nullopt;
  return Program::Construction{root->trace, root->tick};
}

void excuse_starving(std::span<const WeightPtr> weights) {
  for (const WeightPtr& weight : weights) {
    weight->settle(FindingCode::CutWeight);
    weight->settle(FindingCode::CutByCheckpoint);
  }
}

void sort_weights(std::vector<WeightPtr>& weights) {
  std::ranges::sort(weights, {}, [](const WeightPtr& each) { return each->seen_at; });
  weights.erase(std::unique(weights.begin(), weights.end()), weights.end());
}

}  // namespace torchblame::detail
