#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "anomaly/ops/call.h"
#include "anomaly/ops/check_info.h"
#include "anomaly/tensors/tensors.h"
#include "exceptions/report/diagnosis.h"

namespace torchblame::detail {

/// What a scan has found.
struct Scanned {
  Kinds kinds = 0;
  bool is_huge = false;    ///< See `huge_magnitude_of`.
  double first_value = 0;  ///< Only an alarming scan of one element reads it, and a sample.
};

/// A ticket stands for a scan that has been queued. No scan has the ticket 0.
using Ticket = std::uint64_t;

struct ScanRequest {
  /// What it finds opens gates, and can be seen by `has_alarming_scan` without a wait.
  bool is_alarming = false;
  /// If this is not 0, the scans run only if an alarming one from this ticket on has found
  /// anything.
  Ticket gate = 0;
  /// Dense tensors are not scanned but sampled, and the first value is the peak of `scan_sample`.
  /// The result is read as a gated one, which is empty until it has arrived.
  bool only_samples = false;
};

/// Work on a GPU, which runs behind the host. This base class stands for having none.
class Accelerator {
 public:
  virtual ~Accelerator() = default;

  /// While a graph is being captured, nothing may wait and nothing runs.
  virtual bool is_capturing(c10::Device /*device*/) { return false; }
  virtual bool is_capturing_anywhere() { return false; }
  /// Runs work that may wait for a GPU, in a way that spoils no capture on another thread.
  virtual void beside_captures(const std::function<void()>& work) { work(); }

  /// False for a device that we have no kernels for.
  virtual bool can_scan(c10::Device /*device*/) { return false; }
  /// Queues scans in stream order, in as few launches as will do. A scan that cannot be made gets
  /// 0.
  virtual std::vector<Ticket> enqueue_scans(std::span<const Memory> memories,
                                            ScanRequest /*request*/) {
    return std::vector<Ticket>(memories.size());
  }
  /// Waits for the scans queued so far. If the result is false, some may never have run.
  virtual bool wait_for_scans() { return true; }
  /// This is empty for a scan whose gate stayed shut.
  virtual std::optional<Scanned> result_of(Ticket /*ticket*/, c10::ScalarType /*type*/,
                                           bool /*is_gated*/) {
    return std::nullopt;
  }
  /// True if an alarming scan is known to have found something since the last wait.
  virtual bool has_alarming_scan() { return false; }
  /// Adds one scan of all of `memories` to the graph that is being captured.
  virtual Ticket capture_scan(std::span<const Memory> /*memories*/) { return 0; }
  /// What that has found in the replays that have ended since the last call. It does not wait.
  virtual Kinds take_captured(Ticket /*ticket*/) { return 0; }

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
