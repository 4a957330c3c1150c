#pragma once

#include <exception>
#include <optional>
#include <string>

#include "anomaly/nonfinite/origin.h"
#include "anomaly/ops/call.h"
#include "anomaly/tensors/form.h"

namespace torchblame::detail {

/// A large tensor that was alive as an op ran out of memory. The exception may free it.
struct LargeResult {
  WeakStorage storage;
  c10::Device device;
  std::int64_t bytes;
  Trace trace;
  bool has_graph;
};

/// What was known of an op when it threw. Holds no tensor.
struct OpFailure {
  const OpInfo* op = nullptr;
  std::string message;  ///< Its first line.
  Trace trace;
  OpFacts facts;
  std::optional<BadIndex> bad_index;
  OriginPtr non_finite;  ///< The likeliest culprit among the operands' non-finite values.
  std::vector<SeenTensor> operands;        ///< There is one for each in `facts`.
  std::optional<std::string> bad_sample;   ///< The bad index belongs to this sample of a dataset.
  std::vector<LargeResult> large_results;  ///< These two are set if memory has run out.
  std::int64_t resident = 0;
};

OpFailure describe_failure(const Call& call, std::string_view message);

void record_op_failure(const Call& call, const std::exception& error);

/// This thread's latest failure, which may have been handled long ago.
const std::optional<OpFailure>& last_op_failure();

/// The message of an error, without the backtrace that torch appends.
std::string_view message_of(const std::exception& error);

}  // namespace torchblame::detail
