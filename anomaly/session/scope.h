#pragma once

#include <cstdint>
#include <memory>

#include "anomaly/alarms/policy.h"

namespace torchblame::detail {

/// A scope's id is a tick, so the open scope with the highest id is the newest. It sets the
/// options.
using ScopeId = std::uint64_t;

/// Opens a scope. One without a policy switches watching off.
void open_scope(ScopeId id, std::shared_ptr<Policy> policy);
void close_scope(ScopeId id);

/// Lets nothing that has happened so far show in a later report, as between two tests.
void start_afresh();

}  // namespace torchblame::detail
