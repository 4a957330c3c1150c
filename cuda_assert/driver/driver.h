#pragma once

#include <stdexcept>
#include <string>

#include "cuda_assert/driver/driver_api.h"

namespace torchblame::detail {

/// Our own GPU path has failed. This never reaches the program: the work is done another way.
class GpuFault : public std::runtime_error {
 public:
  explicit GpuFault(const std::string& cause, bool context_is_dead = false)
      : std::runtime_error(cause), context_is_dead_(context_is_dead) {}
  /// Then the fault is the program's, and torch will raise it.
  bool context_is_dead() const { return context_is_dead_; }

 private:
  bool context_is_dead_;
};

/// Loaded at first use. These throw `GpuFault` if the library is missing.
const Driver& driver();
const Nvrtc& nvrtc();

/// Throws `GpuFault` unless `result` is success.
void expect_success(int result, const char* call);

#define TORCHBLAME_CUDA(name, ...) expect_success(driver().name(__VA_ARGS__), #name)

}  // namespace torchblame::detail
