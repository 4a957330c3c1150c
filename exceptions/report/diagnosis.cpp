#include "exceptions/report/diagnosis.h"

#include <algorithm>
#include <utility>

namespace torchblame::detail {

bool Diagnosis::is_remote() const {
  return (evidence.birth && evidence.birth->way == BirthWay::Received) ||
         (evidence.error && (evidence.error->peer_has_stopped || evidence.error->has_timed_out));
}

void Diagnosis::blame_stack(Frames stack) {
  point_at(blame, stack);
  evidence.called = called_at(stack);
  if (auto own = own_line_behind(stack)) relate(Relation::OwnCode, std::move(*own));
}

void Diagnosis::blame_backward(Frames running, Frames forward) {
  const Frames inside = inside_backward(running);
  const bool is_recomputing = has_role(inside, Role::Checkpoint);
  if (!has_blamable_frame(inside)) {
    blame_stack(forward);
    // Checkpointing runs the forward pass again.
    evidence.called.is_derivative = !is_recomputing;
  } else if (is_recomputing) {  // The node that is running is an unrelated one.
    blame_stack(running);
  } else {
    Stack both(forward.begin(), forward.end());
    both.insert(both.end(), inside.begin(), inside.end());
    blame_stack(both);
    relate(Relation::ForwardCall, place_of(forward));
  }
  phase = Phase::Backward;
}

void Diagnosis::show_own_line(Frames stack) {
  if (auto own = blame.file ? std::nullopt : own_line_behind(stack))
    relate(Relation::OwnCode, std::move(*own));
}

void Diagnosis::relate(Relation relation, Place place, std::optional<Birth> birth) {
  const bool repeated = std::ranges::any_of(related, [&](const Related& other) {
    return other.file == place.file && other.line == place.line && other.relation == relation;
  });
  if (place.file && place.line && !repeated) {
    related.push_back({std::move(place), relation, std::move(birth)});
  }
}

Diagnosis after_rerun(Diagnosis first, std::optional<Diagnosis> second) {
  if (!second) {  // The first run has only the harm, so its line is not that of the birth.
    Blame position;
    position.step = first.blame.step;
    position.rank = first.blame.rank;
    first.blame = std::move(position);
    first.phase.reset();
    first.evidence.birth.reset();
    std::erase_if(first.related,
                  [](const Related& each) { return each.relation != Relation::Harm; });
    return first;
  }
  // The second run has added a step to the history that the program never took.
  second->losses = std::move(first.losses);
  second->evidence.divergence = first.evidence.divergence;
  second->evidence.growth = std::move(first.evidence.growth);
  second->evidence.knows_weights = first.evidence.knows_weights;
  second->evidence.backward_calls = first.evidence.backward_calls;
  return std::move(*second);
}

}  // namespace torchblame::detail
