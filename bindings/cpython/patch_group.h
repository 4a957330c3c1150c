#pragma once

#include <utility>
#include <vector>

#include "bindings/cpython/interpreter.h"

namespace torchblame::python {

/// Attributes that stay replaced for as long as the group has a user. The GIL guards it.
///
/// A signal's handler can raise between any two steps of Python code, so no Python can put several
/// patches in place or take them away reliably. Here only `add` and `prepare` run Python, and what
/// they leave undone is done by their next call.
class PatchGroup {
 public:
  /// `finder`, unless it is None, is on `sys.meta_path` while the group has a user.
  explicit PatchGroup(py::object finder) : finder_(std::move(finder)) {}

  /// Adds a patch unless the group has it. `make` gets the original, and returns its replacement.
  void add(py::object owner, const py::str& name, py::object make);

  /// Makes the replacements for the attributes as they are now.
  void prepare();

  void acquire();
  void release();

 private:
  struct Patch {
    py::object owner;
    py::str name;
    py::object make;
    py::object original;  ///< This is None if the owner had no such attribute of its own.
    py::object replacement;
    bool is_applied = false;
  };

  void apply_all();

  py::object finder_;
  std::vector<Patch> patches_;
  int users_ = 0;
};

}  // namespace torchblame::python
