#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "anomaly/base/batch.h"
#include "anomaly/base/own_record.h"
#include "anomaly/base/per_thread.h"
#include "anomaly/base/switches.h"
#include "exceptions/report/second_run.h"

namespace torchblame::detail {

/// How much a thread writes down for the detectors of findings. Each value is more than the last.
enum class Surveying : std::uint8_t {
  Off,
  Paused,      ///< The graph was full, and begins anew with the next backward pass.
  AtNextNode,  ///< A program that makes no node trains nothing, and is never surveyed.
  Weights,     ///< Writes to weights and gradients are noted.
  Ops,         ///< Every op of a forward pass goes into the graph too.
};

class SecondRun;
struct Call;

struct ThreadState {
  ThreadState() = default;
  ThreadState(const ThreadState&) = delete;
  ThreadState& operator=(const ThreadState&) = delete;
  ~ThreadState() {
    set_unfinished_trace(false);
    if (recorded != nullptr) remove_recorded_thread(*recorded);
  }

  /// A node has got a trace that needs the GIL to be finished. The next op does that.
  void set_unfinished_trace(bool has_one) {
    if (std::exchange(has_unfinished_trace, has_one) != has_one)
      count_unfinished_trace(has_one ? 1 : -1);
  }

  bool has_unfinished_trace = false;
  int unobserved_depth = 0;  ///< The depth is above 0 inside another op, and during our own work.
  int handler_depth = 0;     ///< The depth is above 0 while an alarm's handler runs.
  bool has_handler_thrown = false;  ///< The exception in flight is that handler's, and not ours.
  int backward_depth = 0;
  int ops_near_large_tensor = 0;  ///< Dead storages are swept before each of this many ops.
  std::size_t unswept_bytes = 0;  ///< Ops have made this many since the latest sweep.
  /// The op whose results are being scanned was logged at this tick.
  std::uint64_t observed_op = 0;
  bool is_journal_too_long = false;
  bool is_outside_pool = false;  ///< The thread is known not to be one of torch's intra-op pool.
  bool is_updating = false;   ///< A backward pass or an optimizer's step runs, so no loss is made.
  bool counts_lines = false;  ///< The thread is the one that trains in a rank.
  Surveying surveying = Surveying::AtNextNode;
  bool was_grad_on_at_node = false;            ///< Only a survey of ops keeps this up to date.
  std::optional<SecondRunEnd> second_run_end;  ///< This is about the compiled graph that runs now.
  SecondRun* second_run = nullptr;             ///< The thread is running a compiled graph again.
  RecordedThread* recorded =
      add_recorded_thread();           ///< This is null in a process without a record.
  const Call* running_call = nullptr;  ///< This is kept up to date only with `recorded`.
  /// A GPU's verdict is due before an optimizer writes anything, or any other op writes a weight.
  std::function<void()> before_next_write;
  std::shared_ptr<const Batch> batch;  ///< An op read this batch last.
};

inline ThreadState& thread_state() {
  return per_thread<ThreadState>();
}

/// Gives a variable another value for as long as it lives.
template <class T>
class Replaced {
 public:
  Replaced(T& place, T value) : place_(place), before_(std::exchange(place, std::move(value))) {}
  ~Replaced() { place_ = std::move(before_); }
  Replaced(const Replaced&) = delete;
  Replaced& operator=(const Replaced&) = delete;

 private:
  T& place_;
  T before_;
};

/// Adds one to a counter for as long as it lives.
class Nested {
 public:
  explicit Nested(int& depth) : depth_(++depth) {}
  ~Nested() { --depth_; }
  Nested(const Nested&) = delete;
  Nested& operator=(const Nested&) = delete;

 private:
  int& depth_;
};

}  // namespace torchblame::detail
