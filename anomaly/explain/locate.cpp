#include "anomaly/explain/locate.h"

#include <utility>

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

void blame_context(Diagnosis& diagnosis, const Context& context) {
  const Stack live = context.live.resolve();
  if (context.in_backward) {
    const Stack forward = forward_stack(context.node, true);
    diagnosis.blame_backward(live, forward);
    if (context.node.parent && !has_role(forward, Role::Checkpoint)) {
      diagnosis.relate(Relation::GradientGraph, place_of(context.node.trace.resolve()));
    }
  } else {
    diagnosis.blame_stack(live);
    diagnosis.phase = phase_of(live);
  }
  diagnosis.blame.step = context.step;
}

void blame_traced_line(Diagnosis& diagnosis, const Blame& traced, Frames live) {
  Blame blame = blame_compiled(traced, live);
  blame.step = diagnosis.blame.step;
  blame.rank = diagnosis.blame.rank;
  diagnosis.blame = std::move(blame);
  diagnosis.phase = Phase::Forward;
}

void blame_running_line(Diagnosis& diagnosis, Frames stack) {
  diagnosis.blame_stack(stack);
  diagnosis.phase = has_role(stack, Role::BackwardEntry) ? Phase::Backward : phase_of(stack);
}

Place place_of(const Context& context) {
  Diagnosis scratch;
  blame_context(scratch, context);
  return static_cast<const Place&>(scratch.blame);
}

}  // namespace torchblame::detail
