#pragma once

#include <chrono>
#include <cstdint>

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

}  // namespace torchblame::detail
