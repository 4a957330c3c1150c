#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "torchblame/report.h"

namespace torchblame {

enum class OnAnomaly : std::uint8_t { Raise, Warn };

/// What is done about a fault that raises nothing, such as a weight that does not learn.
enum class OnFinding : std::uint8_t { Log, Raise, Off };

/// When the results of ops are read for non-finite values.
enum class ScanMode : std::uint8_t {
  Auto,        ///< This is `EveryOp` on the CPU, and `AtBackward` on a GPU.
  EveryOp,     ///< Each result is read as it is made.
  AtBackward,  ///< Losses, gradients and weights are read, and other results only in a bad step.
};

struct Options {
  /// If false, nodes keep their traces and no op is watched.
  bool check_nan = true;
  OnAnomaly on_anomaly = OnAnomaly::Raise;
  /// If set, gets every alarm's report in place of `on_anomaly`, and runs unwatched.
  std::function<void(const Report&)> handler;
  /// How many bad steps in a row the loop may drop by itself.
  int max_skips = 0;
  ScanMode scan = ScanMode::Auto;
  OnFinding on_finding = OnFinding::Log;
  /// If set, gets each finding's report in place of `on_finding`, and runs unwatched.
  std::function<void(const Report&)> finding_handler;
  /// The codes of findings that are not wanted.
  std::vector<std::string> ignore;
};

}  // namespace torchblame
