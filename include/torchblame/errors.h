#pragma once

#include <memory>
#include <stdexcept>

#include "torchblame/report.h"

namespace torchblame {

/// An error that torchblame itself raises. `what()` is the text of its report.
class Error : public std::runtime_error {
 public:
  explicit Error(Report report);
  const Report& report() const noexcept { return *report_; }

 private:
  std::shared_ptr<const Report> report_;  // Shared, so that copying the error cannot throw.
};

/// A NaN or Inf did harm, or a finding was raised.
class AnomalyError : public Error {
 public:
  using Error::Error;
};

/// A check failed.
class CheckError : public Error {
 public:
  using Error::Error;
};

}  // namespace torchblame
