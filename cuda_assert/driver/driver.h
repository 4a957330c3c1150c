#pragma once

#include <stdexcept>
#include <string>

#include "cuda_assert/driver/driver_api.h"

namespace torchblame::detail {

/// Our own GPU path has failed. This never reaches the program: the work is done another way.
class GpuFault : public std::runtime_error {
 public:
  explicit GpuFault(const std::string& cause, int result = 0)
      : std::runtime_error(cause), result_(result) {}
  /// Then the fault is the program's, and torch will raise it.
  bool context_is_dead() const { return is_fatal_result(result_); }
  bool will_pass() const { return is_capture_result(result_); }

 private:
  int result_;
};

/// Loaded at first use. These throw `GpuFault` if the library is missing.
const Driver& driver();
const Nvrtc& nvrtc();

/// Throws `GpuFault` unless `result` is success.
void expect_success(int result, const char* call);

#define TORCHBLAME_CUDA(name, ...) expect_success(driver().name(__VA_ARGS__), #name)

}  // namespace torchblame::detail
