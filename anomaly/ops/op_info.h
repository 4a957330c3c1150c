#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace torchblame::detail {

enum class Access : std::uint8_t {
  Read,
  Update,     ///< Read, then written.
  Overwrite,  ///< Written whole; what it held does not matter.
};

struct ArgumentInfo {
  std::string name;
  Access access = Access::Read;
};

/// Ops that need more than a scan of their results.
enum class Special : std::uint8_t {
  None,
  Detach,
  Item,        ///< Turns a tensor into a number.
  Lift,        ///< Announces a tensor made from a list or an array.
  BatchNorm,   ///< Writes its running statistics while training, and does not declare it.
  Collective,  ///< Fills its first argument later, on another thread.
  Transfer,    ///< Moves a batch to another device or to pinned memory.
};

/// How large a result can get, given how large the operands are. See `bounds.h`.
enum class Growth : std::uint8_t {
  Unknown,
  Unrecorded,  ///< A blank tensor, which is what extensions fill without any op.
  Same,
  Unit,
  Sum,
  Blend,
  Product,
  Cubic,
  SumOfProducts,
  Power,
  Quotient,
};

/// What the observer knows of an op before any call. Instances live for ever.
struct OpInfo {
  Access access(std::size_t argument) const {
    if (argument >= 64 || ((written >> argument) & 1) == 0) return Access::Read;
    return ((overwritten >> argument) & 1) == 0 ? Access::Update : Access::Overwrite;
  }

  // What each call reads comes first, in one cache line.
  std::uint64_t written = 0;  ///< A bit for each argument.
  std::uint64_t overwritten = 0;
  Special special = Special::None;
  Growth growth = Growth::Unknown;
  bool pointwise = false;
  bool per_element = false;      ///< Its lists are independent columns, as in `_foreach_add`.
  bool only_copies = false;      ///< Only copies or selects values.
  bool cannot_make_nan = false;  ///< Cannot make a NaN from finite operands.
  bool custom = false;           ///< May be written with other ops, which are then observed too.
  bool indexes = false;          ///< Takes indices that it checks against a bound.
  std::string name;              ///< "aten::_foreach_div_"
  std::string stem;              ///< "div"
  std::vector<ArgumentInfo> arguments;
};

/// Fills in all that follows from the name and the arguments.
OpInfo describe_op(std::string name, std::vector<ArgumentInfo> arguments, bool pointwise);

}  // namespace torchblame::detail
