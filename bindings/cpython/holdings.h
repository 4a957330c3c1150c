#pragma once

#include <cstdint>
#include <vector>

#include "anomaly/explain/memory_accounts.h"
#include "bindings/cpython/interpreter.h"

namespace torchblame::python {

/// The tensors and arrays that some roots lead to, grouped by who holds them.
class Holdings {
 public:
  /// `rounds` is a list of lists of roots, and a tensor is named from the earliest round that
  /// reaches it. Nothing is reached through `barriers`, which are the namespaces of modules. This
  /// runs no code of the program's, and needs 12 bytes for each object that it passes.
  Holdings(const py::list& rounds, const py::list& barriers, detail::TimeLimit& limit);

  /// The number of the root, counted through all rounds, and the objects from there to a holding.
  std::pair<std::size_t, py::list> path_to(std::size_t holding) const;

  std::vector<detail::Holding> all;
  /// These are the modules and the optimizers, apart from modules that pile up in a container.
  py::list owners_of_state;
  py::list modules;
  bool has_run_out_of_memory = false;

  /// An object on the way to a tensor.
  struct Link {
    py::object object;
    std::int64_t parent;  ///< For a root it is -1 less the root's number.
    std::int64_t branches = 0;
  };

 private:
  void group();

  std::vector<Link> links_;            // A parent comes before its children.
  std::vector<std::int64_t> holders_;  // There is a link for each holding.
};

}  // namespace torchblame::python
