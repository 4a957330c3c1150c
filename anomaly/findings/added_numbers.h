#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <vector>

#include "anomaly/findings/detector.h"

namespace torchblame::detail {

/// Follows the Python number that one line adds to a loss. A number has no address, so it is known
/// by its ratio to numbers that have left torch in the same pass, or else by the source.
class AddedNumber {
 public:
  /// The exits that the number is made from. There are none unless it has changed since last time.
  std::vector<Value*> see(double number, const Value& adder, const Graph& graph, Inquiry& inquiry);

 private:
  double number_ = std::numeric_limits<double>::quiet_NaN();
  std::map<std::uint64_t, double> ratios_;  // Each is to the sum of what has left at one line.
};

}  // namespace torchblame::detail
