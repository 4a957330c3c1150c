#include "anomaly/explain/operands.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "anomaly/explain/make_report.h"
#include "anomaly/explain/sites.h"
#include "anomaly/graph/forms.h"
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

// A layer makes its weights with `empty`, which is not seen, and fills them in the same call.
Reach reach_of(const TrailEnd& end, const Offender& offender, Frames stack) {
  if (offender.property == Property::Graph) return end.reach;
  const bool is_in_constructor = std::ranges::any_of(stack, [](const StackFrame& frame) {
    return frame.owner == Owner::Framework && frame.function.ends_with(".__init__");
  });
  return end.reach == Reach::FirstFilled && is_in_constructor ? Reach::Introduced : end.reach;
}

void relate_to_offender(Diagnosis& diagnosis, Relation relation, Place place) {
  const std::size_t before = diagnosis.related.size();
  diagnosis.relate(relation, std::move(place));
  if (diagnosis.related.size() > before)
    diagnosis.related.back().offender = diagnosis.evidence.offenders.size() - 1;
}

void add_offender(Diagnosis& diagnosis, Offender offender, const std::optional<TrailEnd>& end) {
  const Stack stack = end ? end->value->trace.resolve(Naming::CallOnly) : Stack();
  Offender& added = diagnosis.evidence.offenders.emplace_back(std::move(offender));
  if (!end || !has_blamable_frame(stack)) return;
  const Called called = called_at_origin(stack);
  added.introduction = {reach_of(*end, added, stack), called, end->value->op->stem, std::nullopt,
                        facts_of(end->after)};
  if (end->before) added.introduction->before = facts_of(*end->before);
  relate_to_offender(diagnosis, Relation::OperandOrigin, place_of(stack));
}

void relate_maker(Diagnosis& diagnosis, const Value* maker) {
  if (maker == nullptr || maker->act == Act::Fills || maker->act == Act::Adopts) return;
  Place place = place_of(maker->trace.resolve(Naming::CallOnly));
  const auto is_there = [&](const Place& other) {
    return other.file == place.file && other.line == place.line;
  };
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
    const auto end =
        offender.property == Property::Value ? follow_values(read) : follow_form(read, offender);
    add_offender(diagnosis, std::move(offender), end);
    if (diagnosis.evidence.offenders.size() == 1) relate_maker(diagnosis, shaper_of(read));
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
    add_offender(diagnosis, {std::move(input), Property::Graph}, cut);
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
