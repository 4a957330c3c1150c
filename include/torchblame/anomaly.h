#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "torchblame/errors.h"
#include "torchblame/options.h"

namespace torch::nn {
class Module;
}

namespace torchblame {

/// Watches every thread for as long as it lives. Compile with `-g` to get files and lines.
///
/// A destructor must not throw, so harm that is still queued then is printed. Call `flush` first
/// to have it thrown.
class DetectAnomaly {
 public:
  explicit DetectAnomaly(Options options = {});
  ~DetectAnomaly();
  DetectAnomaly(const DetectAnomaly&) = delete;
  DetectAnomaly& operator=(const DetectAnomaly&) = delete;

 private:
  std::uint64_t id_;
  int exceptions_ = std::uncaught_exceptions();
};

/// No alarm comes from this thread's work while this lives.
class Ignore {
 public:
  Ignore();
  ~Ignore();
  Ignore(const Ignore&) = delete;
  Ignore& operator=(const Ignore&) = delete;
};

/// One training step on this thread. A `c10::Error` that crosses it gains a report, in `what()`
/// and through `report_of`. The model must outlive the guard.
class Step {
 public:
  using Batch = std::vector<std::pair<std::string, at::Tensor>>;

  explicit Step(const torch::nn::Module* model = nullptr,
                std::optional<std::int64_t> index = std::nullopt, Batch batch = {});
  ~Step();
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

 private:
  int exceptions_ = std::uncaught_exceptions();
};

/// Throws `AnomalyError` if the tensor holds a NaN or an Inf, with or without a guard.
void check_finite(const at::Tensor& tensor);

/// Waits for pending checks, and throws the first that failed or any harm that is queued.
void flush();

/// The report of an error of torchblame's, of a failed backward pass, or of a `c10::Error` that
/// has crossed a guard.
std::optional<Report> report_of(const std::exception& error);

}  // namespace torchblame
