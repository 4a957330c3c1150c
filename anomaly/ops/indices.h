#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "anomaly/ops/call.h"

namespace torchblame::detail {

/// What an op demands of one tensor of indices.
struct IndexRule {
  const at::Tensor* indices;
  std::string name;
  std::int64_t low;   ///< 0, or `-size` where negative indices count from the end.
  std::int64_t size;  ///< The first index that is too large.
  std::optional<std::int64_t> ignored;
  std::string bound;  ///< What has that size: "the embedding has 12 rows".
};

std::vector<IndexRule> index_rules(const Call& call);

/// "indices[0, 2] is 12, but the embedding has 12 rows (valid: 0 .. 11)".
std::string bad_index_text(const IndexRule& rule, std::span<const std::int64_t> shape,
                           std::int64_t flat_position, std::int64_t value);

struct BadIndex {
  std::int64_t flat_position;
  std::int64_t value;
};

/// The first index that breaks the rule, if the indices are on the CPU.
std::optional<BadIndex> find_bad_index(const IndexRule& rule);

/// The text for the first such index of a call.
std::optional<std::string> describe_bad_index(const Call& call);

}  // namespace torchblame::detail
