#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <span>
#include <string_view>

#include "anomaly/tensors/form.h"
#include "exceptions/report/job_record.h"

// Writes each collective and each point-to-point call into a rank's record, before it is issued.

namespace torchblame::detail {

/// Empties the record's job, and begins one with this many ranks. The result is false without one.
bool begin_job(std::string_view key, int ranks);

/// `members` is JSON. A group that is used without this is recorded with no members.
void record_group(std::string_view name, std::string_view members, int size, int own_rank,
                  double timeout);

struct CollectiveRow;

/// One of c10d's ops, and where its schema has what the ranks must agree on.
class Collective {
 public:
  static std::optional<Collective> of(const c10::FunctionSchema& schema);

  /// The result is false if nothing was recorded.
  bool record(std::span<const c10::IValue> arguments) const;

 private:
  RecordedCall describe(std::span<const c10::IValue> arguments) const;

  const CollectiveRow* row_ = nullptr;
  std::size_t group_ = 0;
  std::optional<std::size_t> rank_;  // This is the root or the peer.
  std::optional<std::size_t> is_async_;
  std::optional<std::size_t> splits_;
};

/// torch has refused the latest call, so that it has no number.
void forget_latest_call();

struct GroupCalls {
  std::uint64_t all = 0;
  std::uint64_t in_backward = 0;
};

/// How many collectives this rank has called on a group. There is no result outside a job.
std::optional<GroupCalls> calls_of_group(std::string_view name);

/// The tensor that the latest call was given, if it was one.
SeenTensor latest_operand();

}  // namespace torchblame::detail
