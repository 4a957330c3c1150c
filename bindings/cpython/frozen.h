#pragma once

#include <span>

#include "anomaly/death/examination.h"
#include "anomaly/stacks/trace.h"
#include "bindings/cpython/interpreter.h"

// Reads Python's frames and objects with no GIL and no allocation, for the report of a death.

namespace torchblame::python {

/// Finds the index at which a thread is reading a dataset.
class DatasetIndex {
 public:
  /// The frames must come innermost first.
  void offer(const PyCodeObject& code, PyObject* second_argument);
  std::optional<std::int64_t> value() const;

 private:
  PyObject* inner_ = nullptr;
  PyObject* index_ = nullptr;
};

/// True for the functions from which torch waits for a collective.
bool waits_for_ranks(const PyCodeObject& code);

/// See `FrameSource::sketch`. Code objects never change, so any thread may do this for its own.
bool sketch_frame(std::span<const detail::RawFrame> frames, std::size_t which,
                  detail::RecordedFrame& into);

/// The result may be used only in a copy of the process that has one thread. Children of modules
/// that have a `wrapped` name, and the `module` of one of the classes of `wrappers`, add no name.
detail::FrozenProgram frozen_python(py::handle module_class, const py::tuple& wrapped,
                                    const py::tuple& wrappers);

}  // namespace torchblame::python
