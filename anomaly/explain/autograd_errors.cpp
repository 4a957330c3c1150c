#include "anomaly/explain/autograd_errors.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "anomaly/base/switches.h"
#include "anomaly/explain/locate.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/graph/cuts.h"
#include "anomaly/graph/nodes.h"
#include "anomaly/graph/paths.h"
#include "anomaly/record/freezes.h"
#include "anomaly/record/writes.h"
#include "anomaly/tensors/tensors.h"
#include "exceptions/report/text.h"
#include "exceptions/rules/torch_messages.h"

namespace torchblame::detail {
namespace {

at::Tensor overwritten_tensor(const BackwardRequest& request, const NodeFailure& failure,
                              const Raised& raised, Versions versions) {
  NodePtr node;
  each_node(request.roots, {}, [&](const NodePtr& each) {
    const NodeTrace* metadata = NodeTrace::of(*each);
    if (metadata != nullptr && metadata->failure == failure.number)
      node = without_view_wrapper(each);
  });
  for (const at::Tensor& saved :
       node ? frontend().saved_tensors(node) : std::vector<at::Tensor>()) {
    if (!saved.is_inference() && std::cmp_equal(saved._version(), versions.found) &&
        (saved.is_nested() || contains(raised.message, list_text(saved.sizes())))) {
      return saved;
    }
  }
  return {};
}

std::optional<InPlaceWrite> find_write(const NodeFailure& failure, const at::Tensor& saved,
                                       Versions versions) {
  const std::vector<InPlaceWrite> writes = writes_after(failure.made_at);
  AddressKey counter =
      key_of(saved.defined() ? version_counter_of(*saved.unsafeGetTensorImpl()) : nullptr);
  if (counter == AddressKey{}) {  // Without the tensor, only one may have these two versions.
    std::unordered_map<AddressKey, std::uint32_t> latest;
    for (const InPlaceWrite& write : writes) {
      if (write.version == versions.expected || latest.contains(write.version_counter)) {
        latest[write.version_counter] = write.version + 1;
      }
    }
    std::erase_if(latest, [&](const auto& each) { return each.second != versions.found; });
    if (latest.size() != 1) return std::nullopt;
    counter = latest.begin()->first;
  }
  // A few ops write without counting a version, so the last write at that version is the one.
  const auto write = std::find_if(writes.rbegin(), writes.rend(), [&](const InPlaceWrite& each) {
    return each.version_counter == counter && each.version == versions.expected;
  });
  return write == writes.rend() ? std::nullopt : std::optional(*write);
}

void explain_overwrite(Diagnosis& diagnosis, const Raised& raised, const BackwardRequest& request,
                       const NodeFailure& node, Versions versions) {
  Overwrite& overwrite = diagnosis.evidence.overwrite.emplace();
  const at::Tensor saved = overwritten_tensor(request, node, raised, versions);
  if (saved.defined()) {
    overwrite.tensor = facts_of(saved, "", 0);
    overwrite.tensor->name = name_of(weak_storage_of(saved));
  }
  if (const auto write = find_write(node, saved, versions)) {
    blame_running_line(diagnosis, write->trace.resolve());
    diagnosis.blame.op = write->op->name;
    diagnosis.blame.step = write->step;
    overwrite.op = write->op->name.substr(write->op->name.rfind(':') + 1);
  }
  diagnosis.relate(Relation::Save, place_of(forward_stack(node.lineage, true)));
}

void explain_freed_graph(Diagnosis& diagnosis, const NodeFailure& node) {
  diagnosis.blame_stack(forward_stack(node.lineage, true));
  diagnosis.blame.op = node.name;
  diagnosis.phase = Phase::Backward;
  diagnosis.relate(Relation::EarlierBackward, place_of(node.freed_by.resolve()));
}

// The frames up to the line that called `checkpoint`.
Frames up_to_checkpoint(Frames stack) {
  const auto entry = std::ranges::find(stack, Role::Checkpoint, &StackFrame::role);
  return entry == stack.end() ? Frames() : Frames(stack.begin(), entry);
}

void relate_freeze(Diagnosis& diagnosis, const Ancestry& ancestry) {
  std::vector<FrozenUse> uses;
  for (const Value* made : ancestry.values) {
    for (const TensorRead& operand : made->reads) uses.push_back({operand.storage, made->tick});
  }
  // A teacher is frozen on purpose, and perhaps after the student that was not meant to be.
  constexpr std::size_t kMaxLines = 3;
  const std::vector<Trace> lines = freezing_lines(uses);
  for (const Trace& line : lines | std::views::take(kMaxLines))
    diagnosis.relate(Relation::Freeze, place_of(line.resolve()));
}

// No graph was cut, so there never was one.
void explain_uncut(Diagnosis& diagnosis, const TensorRead& output) {
  const Ancestry ancestry = ancestry_of(output);
  const auto is_number = [](const Value* each) { return each->form.rank() == 0; };
  const bool is_constant = ancestry.is_complete && std::ranges::all_of(ancestry.values, is_number);
  std::unordered_set<std::uint64_t> seen;
  for (const Value* made : ancestry.values) {
    if ((is_constant && !made->reads.empty()) || !seen.insert(made->trace.hash()).second) continue;
    const Stack stack = made->trace.resolve();
    if (!has_blamable_frame(stack) || !package_at(stack).empty()) continue;
    diagnosis.blame_stack(stack);
    diagnosis.phase = Phase::Forward;
    diagnosis.evidence.is_loss_constant = is_constant;
    break;
  }
  std::vector<at::Tensor> parameters = parameters_in(frontend().state());
  // A model that has made no node has not been seen.
  if (parameters.empty()) parameters = parameters_in(frontend().search_for_state());
  diagnosis.evidence.trainable = {std::ranges::count_if(parameters, &at::Tensor::requires_grad),
                                  std::ssize(parameters)};
  relate_freeze(diagnosis, ancestry);
}

void explain_no_graph(Diagnosis& diagnosis, const at::Tensor& output) {
  if (!is_scanning_ops()) return;
  const at::Tensor plain = unwrapped(output).front();
  Graph graph;
  const std::vector<Cut> cuts = nearest_cuts(graph, *graph.value_of(plain, {}));
  if (cuts.empty()) explain_uncut(diagnosis, graph.read_of(seen_now(plain)));
  for (const auto& [kind, value, place, is_guess] : cuts) {
    const Stack stack = place->trace.resolve();
    diagnosis.evidence.cuts.push_back({kind, place->op != nullptr ? place->op->stem : "",
                                       static_cast<bool>(place->trace),
                                       has_role(stack, Role::Checkpoint), is_guess});
    if (diagnosis.evidence.cuts.size() > 1) {
      diagnosis.relate(Relation::OtherCut, place_of(stack));
      return;
    }
    diagnosis.blame_stack(stack);
    if (place->op != nullptr) diagnosis.blame.op = place->op->name;
    diagnosis.phase = Phase::Forward;
    diagnosis.blame.step = place->step;
    diagnosis.relate(Relation::CheckpointCall, place_of(up_to_checkpoint(stack)));
  }
}

}  // namespace

bool explain_classic_error(Diagnosis& diagnosis, const Raised& raised,
                           const BackwardRequest& request, const std::optional<NodeFailure>& node) {
  const auto without_graph = std::ranges::find_if(
      request.outputs, [](const at::Tensor& each) { return !each.requires_grad(); });
  if (without_graph != request.outputs.end()) {
    diagnosis.kind = ReportKind::NoGraph;
    explain_no_graph(diagnosis, *without_graph);
  } else if (const auto versions = versions_in(raised.message)) {
    diagnosis.kind = ReportKind::Inplace;
    if (node) explain_overwrite(diagnosis, raised, request, *node, *versions);
  } else if (tells_of_freed_graph(raised.message)) {
    diagnosis.kind = ReportKind::FreedGraph;
    if (node) explain_freed_graph(diagnosis, *node);
  } else {
    return false;
  }
  return true;
}

}  // namespace torchblame::detail
