#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "exceptions/report/facts.h"
#include "torchblame/report.h"

namespace torchblame::detail {

/// Whose code a frame runs.
enum class Owner : std::uint8_t {
  User,
  Package,    ///< Installed, but not one of the below.
  Framework,  ///< torch, torchblame, the standard library and generated code: never blamed.
};

/// What a framework frame tells about the frames inside it.
enum class Role : std::uint8_t {
  Plain,
  ModuleCall,
  BackwardEntry,
  OptimizerStep,
  Closure,  ///< The forward and backward passes that an optimizer's step calls back.
  Checkpoint,
};

/// The role of a function of torch's that is no module's call. The file is given from torch's
/// folder.
Role role_in_torch(std::string_view file, std::string_view function);

struct StackFrame {
  std::string file;
  int line = 0;
  std::string function;
  Owner owner = Owner::Framework;
  Role role = Role::Plain;
  std::optional<std::string> module;  ///< For a module call whose module has a name.
  std::optional<std::string> source;
  std::optional<int> column;
  std::optional<int> end_column;
  bool names_a_test = false;  ///< Its function uses `isnan` or one of its kin somewhere.
  std::optional<std::string>
      callee;                ///< The innermost line that can be blamed calls this of torch's.
  bool has_changed = false;  ///< Its file no longer holds the code that ran.
};

/// Outermost first.
using Stack = std::vector<StackFrame>;
using Frames = std::span<const StackFrame>;

bool has_blamable_frame(Frames stack);
bool has_role(Frames stack, Role role);

/// True if torch is fetching a batch, with no line of a dataset or of a collator running.
bool is_loaders_own(Frames stack);

/// The frames that the innermost backward pass runs. On an engine thread that is all of them.
Frames inside_backward(Frames stack);

enum class Phase : std::uint8_t { Forward, Backward, Optimizer };

/// The phase of a stack that is not inside a backward pass.
Phase phase_of(Frames stack);

/// The innermost line outside the framework, and the innermost module being called.
Place place_of(Frames stack);

inline bool is_same_place(const Place& one, const Place& other) {
  return one.file == other.file && one.line == other.line;
}

/// The innermost line of the program's own, if `place_of` gives one in a package.
std::optional<Place> own_line_behind(Frames stack);

/// The installed package that the line of `place_of` lies in, or nothing.
std::string package_at(Frames stack);

/// What the line of `place_of` is doing.
Called called_at(Frames stack);

/// Sets the place and the stack of `blame`.
void point_at(Blame& blame, Frames stack);

/// A line as it was when compiled code was traced, for a call of that code from `live`. A module
/// name that starts with a dot is relative to the module being called.
Blame blame_compiled(Blame traced, Frames live);

}  // namespace torchblame::detail
