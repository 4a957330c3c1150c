#include "anomaly/explain/locate.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>
#include <vector>

#include "anomaly/base/frontend.h"

namespace torchblame::detail {

Stack forward_stack(const Lineage& node, bool through_parents) {
  Stack stack = node.trace.resolve();
  const Frames inside = inside_backward(stack);
  if (!node.parent || has_blamable_frame(inside) ||
      !(through_parents || has_role(inside, Role::Checkpoint))) {
    return stack;
  }
  Stack outer = forward_stack(*node.parent, through_parents);
  if (outer.empty()) return stack;
  // What was recomputed may be a torch module, which has a name though it has no line.
  outer.insert(outer.end(), inside.begin(), inside.end());
  return outer;
}

void blame_backward(Report& report, Frames running, const Stack& forward) {
  const Frames inside = inside_backward(running);
  const bool is_recomputing = has_role(inside, Role::Checkpoint);
  if (!has_blamable_frame(inside)) {
    blame_stack(report, forward);
  } else if (is_recomputing) {  // The node that is running is an unrelated one.
    blame_stack(report, running);
  } else {
    Stack both = forward;
    both.insert(both.end(), inside.begin(), inside.end());
    blame_stack(report, both);
    relate(report, place_of(forward, "the forward call that this ran for"));
  }
  report.blame.phase = "backward";
}

void blame_context(Report& report, const Context& context) {
  const Stack live = context.live.resolve();
  if (context.in_backward) {
    const Stack forward = forward_stack(context.node, true);
    blame_backward(report, live, forward);
    if (context.node.parent && !has_role(forward, Role::Checkpoint)) {
      relate(report,
             place_of(context.node.trace.resolve(), "this call built the graph of its gradient"));
    }
  } else {
    blame_stack(report, live);
    report.blame.phase = phase_of(live);
  }
  report.blame.step = context.step;
  report.blame.rank = frontend().rank();
}

Place place_of(const Context& context, std::string label) {
  Report scratch;
  scratch.blame.label = std::move(label);
  blame_context(scratch, context);
  return static_cast<const Place&>(scratch.blame);
}

void note_missing_trace(Report& report) {
  report.notes.emplace_back(
      "There is no forward information for this node: it was made while watching was off.");
  report.help.emplace_back("run the forward pass inside torchblame.detect_anomaly() to get it");
}

std::string position_text(const Blame& blame) {
  std::vector<std::string> parts;
  if (blame.rank) parts.push_back(fmt::format("rank {}", *blame.rank));
  if (blame.step) parts.push_back(fmt::format("step {}", *blame.step));
  return parts.empty() ? "" : fmt::format(" ({})", fmt::join(parts, ", "));
}

}  // namespace torchblame::detail
