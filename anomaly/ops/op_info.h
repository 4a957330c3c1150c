#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "anomaly/ops/op_table.h"

namespace torchblame::detail {

enum class Access : std::uint8_t {
  Read,
  Update,     ///< The op reads it, and then writes it.
  Overwrite,  ///< The op writes all of it, so what it held does not matter.
};

struct ArgumentInfo {
  std::string name;
  Access access = Access::Read;
};

/// What the observer knows of an op before any call: its schema and its row. Instances live for
/// ever.
struct OpInfo {
  Access access(std::size_t argument) const {
    if (argument >= 64 || ((written >> argument) & 1) == 0) return Access::Read;
    return ((overwritten >> argument) & 1) == 0 ? Access::Update : Access::Overwrite;
  }

  bool has(Traits trait) const { return (traits & trait) != 0; }
  bool is(Math wanted) const { return math == wanted; }
  bool is(Family wanted) const { return family == wanted; }
  bool is(Special wanted) const { return special == wanted; }
  bool only_copies() const { return has(kCopies); }
  bool cannot_make_nan() const { return has(kCopies | kMakesNoNan); }
  /// True for an operand, or the new result at a position, that may hold any bits in healthy runs.
  bool reads_padding(std::size_t argument) const {
    return has(kTakesMasks) && arguments[argument].name == "logsumexp";
  }
  bool pads(std::size_t result) const {
    return has(kLeavesGaps) || (result > 0 && has(kPadsStatistics));
  }
  bool takes_indices() const { return indexing != Indexing::None; }

  // What each call reads comes first, so that it lies in one cache line.
  std::uint64_t written = 0;  ///< The mask has a bit for each argument.
  std::uint64_t overwritten = 0;
  Special special = Special::None;
  Growth growth = Growth::Unknown;
  Indexing indexing = Indexing::None;
  Family family = Family::Other;
  Traits traits = 0;
  Math math = Math::Other;
  bool needs_preparing = false;  ///< The observer has something to do before the op runs.
  bool is_unusual = false;       ///< That is more than to note what the op writes.
  bool changes_only_view = false;
  bool custom = false;     ///< The op may be written with other ops, which are then observed too.
  bool is_seeded = false;  ///< The op may draw random numbers.
  bool is_pseudo = false;  ///< The op has no name in the dispatcher, and so none in `blame.op`.
  std::array<char, 48> recorded_name{};  ///< Of a fixed size, the name is quick to copy.
  std::string name;                      ///< An example is "aten::_foreach_div_".
  std::string overload;
  std::string stem;  ///< An example is "div". Reports call the op by it.
  std::vector<ArgumentInfo> arguments;
};

/// Joins an op's schema with its row. The two flags are torch's tags.
OpInfo describe_op(std::string name, std::vector<ArgumentInfo> arguments, bool is_pointwise,
                   bool is_seeded = false);

/// An `OpInfo` for something that reads tensors and is no call of the dispatcher.
const OpInfo& pseudo_op(const std::string& name, std::vector<ArgumentInfo> arguments = {
                                                     {"input"}, {"written", Access::Update}});

}  // namespace torchblame::detail
