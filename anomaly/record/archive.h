#pragma once

#include <c10/util/FunctionRef.h>

#include <array>
#include <span>

#include "anomaly/record/records.h"

// The archive remembers where a tensor came from for as long as that lives, after the log has
// moved on.

namespace torchblame::detail {

/// Keeps the records behind those of `pins` whose storages still live, each with its nearest
/// ancestors among the `recent` ops, which come oldest first.
void archive_living(std::span<const Pin> pins, const std::array<OpRecords, 2>& recent);

/// Visits each record, in no order and some more than once. It has one result, whose address was
/// pinned until the given tick. The records stay valid for as long as no thread logs an op.
void each_archived(c10::function_ref<void(const OpRecord&, std::uint64_t)> visit);

}  // namespace torchblame::detail
