#pragma once

#include <optional>

#include "exceptions/report/diagnosis.h"

// How every report begins and ends.

namespace torchblame::detail {

/// An empty diagnosis that has this process's rank and this thread's step.
Diagnosis start_diagnosis(ReportKind kind);

/// What the program calls a storage, if it is alive and has a name.
std::optional<Name> name_of(const WeakStorage& storage, bool may_search = true);

/// `facts`, with the names of its first operands.
OpFacts with_names(OpFacts facts);

/// Adds this thread's batch to a diagnosis, and puts it into words.
Report make_report(Diagnosis diagnosis);

/// The count of those so far. It tells the work for one report from that for the next.
std::uint64_t reports_made();

/// Counts work that may have looked up names, and that no report need follow.
void count_unmade_report();

}  // namespace torchblame::detail
