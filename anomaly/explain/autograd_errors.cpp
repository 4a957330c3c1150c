#include "anomaly/explain/autograd_errors.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <unordered_map>

#include "anomaly/autograd/graph.h"
#include "anomaly/base/switches.h"
#include "anomaly/explain/births.h"
#include "anomaly/explain/locate.h"
#include "anomaly/observer/cuts.h"
#include "anomaly/observer/writes.h"
#include "anomaly/tensors/tensors.h"
#include "exceptions/text.h"

namespace torchblame::detail {
namespace {

constexpr std::string_view kNeedsWatchedOps =
    "run this under torchblame.detect_anomaly(), with check_nan=True, to find that line";

std::optional<std::uint32_t> number_after(std::string_view text, std::string_view lead) {
  const auto at = text.find(lead);
  if (at == std::string_view::npos) return std::nullopt;
  text.remove_prefix(at + lead.size());
  std::uint32_t number = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), number);
  return parsed.ec == std::errc() ? std::optional(number) : std::nullopt;
}

// The version that the node saved is private to it, so the two versions come from the message.
struct Versions {
  std::uint32_t found;
  std::uint32_t expected;
};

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
  const std::vector<InPlaceWrite> writes = writes_since(failure.writes_before);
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

void explain_overwrite(Report& report, const Raised& raised, const BackwardRequest& request,
                       const std::optional<NodeFailure>& node, Versions versions) {
  report.kind = "inplace";
  report.message = "a tensor that backward needs was overwritten";
  if (!node) return;
  const at::Tensor saved = overwritten_tensor(request, *node, raised, versions);
  if (saved.defined()) {
    const TensorFacts facts = facts_of(saved, "", 0);
    report.facts.push_back(
        fmt::format("{}: {}", name_or(weak_storage_of(saved), "the tensor"), tensor_text(facts)));
  }
  if (const auto write = find_write(*node, saved, versions)) {
    const Stack stack = write->trace.resolve();
    const std::string op = write->op->name.substr(write->op->name.rfind(':') + 1);
    report.blame.label = fmt::format("{} overwrote it here", op);
    blame_stack(report, stack);
    report.blame.op = write->op->name;
    report.blame.step = write->step;
    report.blame.phase = has_role(stack, Role::BackwardEntry) ? "backward" : phase_of(stack);
    report.message += " by " + op;
    report.help.emplace_back(
        report.blame.phase == "optimizer"
            ? "call every backward() before this step(), or run the forward pass again after it"
            : "use the out-of-place form of this op, or clone() the tensor before writing to it");
  } else if (!is_scanning_ops()) {
    report.help.emplace_back(kNeedsWatchedOps);
  } else {
    report.notes.emplace_back(
        "The write was not seen: no watched op made it, or it was too long ago.");
  }
  relate(report,
         place_of(forward_stack(node->lineage, true), fmt::format("{} saved it here", node->name)));
}

void explain_freed_graph(Report& report, const std::optional<NodeFailure>& node) {
  report.kind = "freed_graph";
  report.message = "an earlier backward pass has freed this part of the graph";
  report.help.emplace_back(
      "add the losses and call backward() once; detach() or recompute what is kept from an "
      "earlier step; or pass retain_graph=True to the earlier call");
  if (!node) return;
  report.blame.label = fmt::format("{} was made here, and needs what it saved", node->name);
  blame_stack(report, forward_stack(node->lineage, true));
  report.blame.op = node->name;
  report.blame.phase = "backward";
  relate(report, place_of(node->freed_by.resolve(), "this earlier call freed it"));
}

struct CutText {
  std::string label;
  std::string help;
};

CutText text_of(const Cut& cut, Frames stack) {
  switch (cut.kind) {
    case CutKind::Detach:
      return {"detach() cut the graph here", "detach only what you log or use as a target"};
    case CutKind::Data:
      return {"this uses a tensor's .data, which has no graph", "use the tensor itself"};
    case CutKind::Item:
      return {"the value became a Python number here",
              "keep it a tensor; torch.stack joins scalars and keeps their graphs"};
    case CutKind::Discrete:
      return {fmt::format("{} gives integers or booleans, which have no gradient", cut.op->stem),
              "compute the loss from the scores themselves"};
    case CutKind::Gradient:
      return {"this gradient was computed without a graph", "pass create_graph=True here"};
    case CutKind::NoGrad:
      break;
  }
  if (has_role(stack, Role::Checkpoint)) {
    return {"reentrant checkpointing ran this without a graph, as no input needed one",
            "pass use_reentrant=False to checkpoint()"};
  }
  return {"this ran with gradients switched off",
          "move it out of torch.no_grad() or inference_mode(), or check set_grad_enabled()"};
}

// The frames up to the line that called `checkpoint`.
Frames up_to_checkpoint(Frames stack) {
  const auto entry = std::ranges::find(stack, Role::Checkpoint, &StackFrame::role);
  return entry == stack.end() ? Frames() : Frames(stack.begin(), entry);
}

void explain_no_graph(Report& report, const at::Tensor& output) {
  report.kind = "no_graph";
  report.message = "the loss has no graph";
  const std::vector<Cut> cuts =
      is_scanning_ops() ? cuts_of(unwrapped(output).front()) : std::vector<Cut>();
  if (!is_scanning_ops()) {
    report.help.emplace_back(kNeedsWatchedOps);
  } else if (cuts.empty()) {
    report.message += ": nothing in it was trainable";
    report.notes.emplace_back("No watched op on the way to it had an operand with requires_grad.");
    report.help.emplace_back(
        "check that some parameters have requires_grad=True, and that no value went through NumPy "
        "or Python on the way");
  } else {
    const Stack stack = cuts[0].trace.resolve();
    const CutText text = text_of(cuts[0], stack);
    report.message += ": " + std::string(cuts[0].trace ? "it was cut on the way" : text.label);
    report.blame.label = cuts[0].trace ? text.label : "";
    blame_stack(report, stack);
    if (cuts[0].op != nullptr) report.blame.op = cuts[0].op->name;
    report.blame.phase = "forward";
    report.blame.step = cuts[0].step;
    report.help.push_back(text.help);
    relate(report, place_of(up_to_checkpoint(stack), "checkpoint() was called here"));
  }
  if (cuts.size() > 1) {
    const Stack stack = cuts[1].trace.resolve();
    relate(report, place_of(stack, "another part of the loss: " + text_of(cuts[1], stack).label));
  }
}

}  // namespace

bool explain_classic_error(Report& report, const Raised& raised, const BackwardRequest& request,
                           const std::optional<NodeFailure>& node) {
  const auto& outputs = request.outputs;
  const auto without_graph =
      std::ranges::find_if(outputs, [](const at::Tensor& each) { return !each.requires_grad(); });
  const auto found = number_after(raised.message, "is at version ");
  const auto expected = number_after(raised.message, "expected version ");
  if (without_graph != outputs.end()) {
    explain_no_graph(report, *without_graph);
  } else if (found && expected) {
    explain_overwrite(report, raised, request, node, {*found, *expected});
  } else if (contains(raised.message, "through the graph a second time")) {
    explain_freed_graph(report, node);
  } else {
    return false;
  }
  return true;
}

}  // namespace torchblame::detail
