#pragma once

#include <cstdint>
#include <optional>

#include "exceptions/report/process_record.h"

// Writes into the process's record what a thread was doing when a fatal signal came. The reading is
// done by a copy of the process, so both `examine` functions are safe in a handler.

namespace torchblame::detail {

/// What only the program's language can read from the frames and objects of a frozen process.
struct FrozenProgram {
  /// The result is false for a module that has no name.
  bool (*name_module)(const void* module, PathText& name);
  /// The index at which the calling thread is reading a dataset.
  std::optional<std::int64_t> (*dataset_index)();
  /// Lets frames be walked even while the language shuts down, as a copy may crash on them.
  void (*allow_walks)();
};

void set_frozen_program(FrozenProgram program);

/// This is for the thread that has crashed. `context` is its handler's.
void examine_crash(const void* context, double deadline);

/// This is for any other thread, which may have started the op in which that one was helping.
void examine_bystander(bool has_started_op, double deadline);

}  // namespace torchblame::detail
