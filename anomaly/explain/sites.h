#pragma once

#include "anomaly/ops/op_info.h"
#include "anomaly/stacks/context.h"
#include "exceptions/report/facts.h"

namespace torchblame::detail {

/// An op, as a part of what a line has `called`. In backward, `node` has run it.
OpSite site_of(const OpInfo* op, Called called, std::string_view node = {});

/// The same for an op that ran in `context`.
OpSite site_of(const OpInfo* op, const Context& context);

/// What the line that has made a tensor is doing. Its stack ends at that line, so any package
/// counts as a library.
Called called_at_origin(Frames stack);

}  // namespace torchblame::detail
