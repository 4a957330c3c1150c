#include "exceptions/report/diagnosis.h"

#include <algorithm>
#include <utility>

namespace torchblame::detail {

bool Diagnosis::is_remote() const {
  return (evidence.birth && evidence.birth->way == BirthWay::Received) ||
         (evidence.error && evidence.error->peer_has_stopped);
}

void Diagnosis::blame_stack(Frames stack) {
  point_at(blame, stack);
  evidence.called = called_at(stack);
  if (auto own = own_line_behind(stack)) relate(Relation::OwnCode, std::move(*own));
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

}  // namespace torchblame::detail
