#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "anomaly/base/frontend.h"
#include "anomaly/stacks/trace.h"
#include "exceptions/report/memory.h"

// Gives each storage to one of those who hold it. Nothing here allocates a tensor or runs an op.
namespace torchblame::detail {

/// The time that a search may take. It is cheap enough to be asked at each of the search's steps.
class TimeLimit {
 public:
  explicit TimeLimit(double seconds) : seconds(seconds) {}

  bool is_over() {
    constexpr std::uint32_t kStepsPerReading = 1024;
    if (!has_run_out_ && steps_++ % kStepsPerReading == 0)
      has_run_out_ = std::chrono::duration<double>(Clock::now() - start_).count() >= seconds;
    return has_run_out_;
  }
  bool has_run_out() const { return has_run_out_; }

  const double seconds;

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
  std::uint32_t steps_ = 0;
  bool has_run_out_ = false;
};

/// Memory on the host that belongs to no tensor, such as an array of NumPy's.
struct Array {
  const void* data;
  std::int64_t bytes;
  std::int64_t shown_bytes;
};

/// A container of the program's with all that is in it, or else one tensor or array.
struct Holding {
  std::vector<at::Tensor> tensors;
  std::vector<Array> arrays;
  std::int64_t entries = 0;  ///< The count is 0 unless this is a container.
  /// Of two that share a graph, an attribute or an outer frame's variable is the one that lasts.
  int transience = 0;
};

struct Account {
  Holder holder;  ///< The holder has no name or line yet.
  std::size_t holding = 0;
  Trace saver;  ///< This line has saved the activations, or made most of what has been freed.
  std::unordered_set<const void*> modules;  ///< These have saved the activations.
};

struct Accounts {
  /// Puts an account in its place, unless it is empty.
  void insert(Account account);

  std::vector<Account> largest_first;
  bool has_run_out_itself = false;
};

/// Counts what lies on `device`, which stands for any of its type if it has no index.
Accounts draw_up_accounts(const std::string& device, std::span<const StateTensor> model,
                          std::span<const Holding> holdings, TimeLimit& limit);

}  // namespace torchblame::detail
