#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "anomaly/ops/call.h"
#include "anomaly/ops/check_info.h"
#include "anomaly/tensors/tensors.h"
#include "exceptions/diagnosis.h"

namespace torchblame::detail {

struct DeviceScan {
  Census census;  ///< Only the counts.
  double first_value = 0;
};

/// Work on a GPU, which runs behind the host. This base class stands for having none.
class Accelerator {
 public:
  virtual ~Accelerator() = default;

  /// While a graph is being captured, nothing may wait and nothing runs.
  virtual bool is_capturing(c10::Device /*device*/) { return false; }
  virtual bool is_capturing_anywhere() { return false; }
  /// Queues a scan in stream order. False if that cannot be done.
  virtual bool enqueue_scan(const Memory& /*memory*/, bool /*reads_value*/) { return false; }
  /// Waits for the scans queued since the last call, and returns them in order; none on failure.
  virtual std::vector<DeviceScan> collect_scans() { return {}; }

  /// These two queue a check in stream order. They return false if the CPU must do it instead.
  virtual bool enqueue_check(const CheckInfo& /*check*/, const Memory& /*condition*/) {
    return false;
  }
  virtual bool enqueue_predicate(const CheckInfo& /*check*/, const PredicateProgram& /*program*/,
                                 std::span<const Memory> /*operands*/) {
    return false;
  }
  /// Queues a test of the call's indices, ahead of the op that would die of them.
  virtual void check_indices(const Call& /*call*/) {}
  virtual void capture_finite_check(const at::Tensor& /*tensor*/) {}
  /// Moves the checks that have failed to the pending queue.
  virtual void collect_checks(bool /*wait*/) {}
  /// Waits for pending checks and scans for a bounded time, since a stream may be stuck behind a
  /// rank that has gone. False if that did not suffice.
  virtual bool wait_briefly() { return true; }
  /// Explains the fatal device error that `message` tells of, if it does.
  virtual std::optional<Diagnosis> explain_fault(std::string_view /*message*/) {
    return std::nullopt;
  }
};

Accelerator& accelerator();
void set_accelerator(Accelerator* replacement);

}  // namespace torchblame::detail
