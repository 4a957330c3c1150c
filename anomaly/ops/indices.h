#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "anomaly/ops/call.h"
#include "exceptions/report/evidence.h"

namespace torchblame::detail {

/// One tensor of indices in a call, and what the op demands of it.
struct IndexRule {
  const at::Tensor* indices;
  IndexLimit limit;
  std::optional<std::int64_t> ignored;
};

std::vector<IndexRule> index_rules(const Call& call);

struct IndexAt {
  std::int64_t flat_position;
  std::int64_t value;
};

/// The first index that breaks the rule, if the indices are on the CPU.
std::optional<IndexAt> find_bad_index(const IndexRule& rule);

/// The first such index of a call.
std::optional<BadIndex> describe_bad_index(const Call& call);

}  // namespace torchblame::detail
