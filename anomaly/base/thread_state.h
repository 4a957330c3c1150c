#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "anomaly/base/per_thread.h"
#include "anomaly/provenance/origin.h"

namespace torchblame::detail {

struct Policy;

struct ThreadState {
  int hidden = 0;     ///< Above 0, ops are not observed: inside another op, or our own work.
  int unwatched = 0;  ///< Above 0, an alarm's handler is running.
  int ignoring = 0;
  int backward_depth = 0;
  bool is_outside_pool = false;
  bool is_updating = false;  ///< In a backward pass or an optimizer's step, where no loss is made.
  std::optional<std::int64_t> step;
  std::shared_ptr<const Batch> batch;  ///< The batch that an op read last.
  std::shared_ptr<Policy> own_policy;  ///< Overrides the scopes, for a replayed step.
};

inline ThreadState& thread_state() {
  return per_thread<ThreadState>();
}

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
