#include "anomaly/explain/operands.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "anomaly/explain/introductions.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/graph/graph.h"
#include "anomaly/graph/nodes.h"
#include "anomaly/graph/paths.h"
#include "anomaly/graph/trail.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxUnusedInputs = 2;

// Of two that disagree, a weight is mostly right, and what `.to()` has left behind is mostly wrong.
int suspicion_of_operand(const Rejected& rejected) {
  const Offender& offender = rejected.offender;
  const TensorFacts& tensor = offender.tensor;
  if (offender.is_limit) return -1;
  const bool is_moved =
      offender.property == Property::Dtype || offender.property == Property::Device;
  if (tensor.name && (tensor.name->role == TensorRole::OptimizerState ||
                      (tensor.name->role == TensorRole::Attribute && is_moved)))
    return 4;
  if (offender.property == Property::Device && tensor.device == "meta") return 4;
  const bool is_unusual = offender.property == Property::Dtype
                              ? tensor.dtype == "float64" || tensor.largest == 0
                              : offender.property == Property::Device && tensor.device == "cpu";
  return (is_unusual ? 2 : 0) + (tensor.is_parameter ? 0 : 1);
}

void relate_to_offender(Diagnosis& diagnosis, Relation relation, Place place) {
  const std::size_t before = diagnosis.related.size();
  diagnosis.relate(relation, std::move(place));
  if (diagnosis.related.size() > before)
    diagnosis.related.back().offender = diagnosis.evidence.offenders.size() - 1;
}

void add_offender(Diagnosis& diagnosis, Offender offender, Trail trail) {
  if (offender.is_limit && (!trail.origin || trail.origin->introduction.reach != Reach::Introduced))
    return;
  Offender& added = diagnosis.evidence.offenders.emplace_back(std::move(offender));
  if (!trail.origin) return;
  if (trail.promotion && !is_same_place(trail.promotion->place, trail.origin->place) &&
      !is_same_place(trail.promotion->place, diagnosis.blame)) {
    added.promotion = std::move(trail.promotion->introduction);
    relate_to_offender(diagnosis, Relation::Promotion, std::move(trail.promotion->place));
  }
  added.introduction = std::move(trail.origin->introduction);
  relate_to_offender(diagnosis, Relation::OperandOrigin, std::move(trail.origin->place));
}

void relate_maker(Diagnosis& diagnosis, const Value* maker) {
  if (maker == nullptr || maker->act == Act::Fills || maker->act == Act::Adopts) return;
  const Stack stack = maker->trace.resolve(Naming::CallOnly);
  // Neither a library's last conversion nor the loop over a loader is a line to look at.
  if (!package_at(stack).empty() || is_loaders_own(stack)) return;
  Place place = place_of(stack);
  const auto is_there = [&](const Place& other) { return is_same_place(other, place); };
  if (!is_there(diagnosis.blame) && std::ranges::none_of(diagnosis.related, is_there))
    relate_to_offender(diagnosis, Relation::OperandMaker, std::move(place));
}

}  // namespace

void add_offenders(Diagnosis& diagnosis, std::vector<Rejected> rejected) {
  if (rejected.empty()) return;
  std::ranges::stable_sort(rejected, std::greater<>(), suspicion_of_operand);
  Graph graph;
  const auto first_origin = std::ssize(diagnosis.related);
  for (auto& [offender, seen] : rejected) {
    const TensorRead read = graph.read_of(seen);
    const bool is_first = diagnosis.evidence.offenders.empty();
    Trail trail = follow_operand(read, offender);
    add_offender(diagnosis, std::move(offender), std::move(trail));
    if (is_first) relate_maker(diagnosis, shaper_of(read));
  }
  std::rotate(diagnosis.related.begin(), diagnosis.related.begin() + first_origin,
              diagnosis.related.end());
}

void add_unused_inputs(Diagnosis& diagnosis, const BackwardRequest& request) {
  if (request.inputs.size() != request.wanted.size()) return;
  std::unordered_set<const Node*> reached;
  each_node(request.roots, {}, [&](const NodePtr& node) { reached.insert(node.get()); });
  Graph graph;
  for (std::size_t i = 0;
       i < request.inputs.size() && diagnosis.evidence.offenders.size() < kMaxUnusedInputs; ++i) {
    if (reached.contains(request.wanted[i].function.get())) continue;
    TensorFacts input =
        facts_of(request.inputs[i],
                 request.inputs.size() == 1 ? "input" : fmt::format("input at index {}", i), 0);
    input.name = name_of(input.storage, input.is_parameter);
    std::optional<TrailEnd> cut;
    for (const at::Tensor& output : request.outputs) {
      if (!cut)
        cut = why_unreached(graph.read_of(seen_now(request.inputs[i])),
                            graph.read_of(seen_now(output)));
    }
    add_offender(diagnosis, {std::move(input), Property::Graph},
                 {cut ? describe_end(*cut, Property::Graph) : std::nullopt});
  }
}

void add_samples_of_index(Diagnosis& diagnosis, const Batch& batch,
                          std::span<const std::int64_t> shape,
                          std::span<const std::int64_t> position) {
  const bool has_rows =
      !position.empty() && !shape.empty() && shape[0] == std::ssize(batch.indices);
  diagnosis.evidence.sample_basis = has_rows ? SampleBasis::Rows : SampleBasis::Batch;
  diagnosis.samples = has_rows ? std::vector{batch.indices[static_cast<std::size_t>(position[0])]}
                               : batch.all_indices();
}

}  // namespace torchblame::detail
