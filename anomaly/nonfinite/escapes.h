#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "anomaly/nonfinite/origin.h"
#include "exceptions/report/finding.h"

// Remembers the computed NaNs that have left torch, until the program has had time to test them.
namespace torchblame::detail {

struct Exit {
  FindingForm way;
  Trace trace;
};

/// The NaNs of one line.
struct Escape {
  std::vector<OriginPtr> origins;
  std::vector<Exit> exits;
  std::int64_t optimizer_steps = 0;  ///< The process had taken this many as the first one left.
  std::uint64_t step_ended_at = 0;   ///< The latest of them had ended at this tick.
};

/// A tensor has left torch. One on a GPU counts only if the values that came back `hold_nan`.
void note_exit(const at::Tensor& tensor, FindingForm way, bool hold_nan);

/// `torch.save` is about to write a tensor. On a GPU this starts a scan, which has run by the time
/// that the program has waited for its own copy.
void note_saving(const at::Tensor& tensor);
void end_saving(bool has_saved);

/// Takes those escapes whose first exit lies at least this many optimizer steps back.
std::vector<Escape> take_escapes(std::int64_t age);
void note_step_ended();

}  // namespace torchblame::detail
