#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "anomaly/base/switches.h"
#include "anomaly/nonfinite/deferred/entry.h"

// Ops whose results are not known in time are written down: all those on a GPU, and under
// `ScanMode::AtBackward` those on the CPU. Once a scan has found a bad value, the blame rule runs
// over the journal as it would have at once.

namespace torchblame::detail {

/// True if the marks of this tensor are known only once the journal has been settled.
inline bool is_journaled(const at::Tensor& tensor) {
  return tensor.is_cpu() ? is_cpu_journaled() : tensor.is_cuda();
}

/// This is called before a collective, and an op that draws random numbers or asserts its operand.
void prepare_entry(const Call& call);

/// Makes the entry of an op at once. `unheld` are operands that the call has not kept alive.
void add_entry(Call& call, const Arguments& arguments, std::span<const WeakView> unheld);

/// Ends a journal that has outgrown its budget.
[[gnu::cold]] void end_long_journal();

/// Starts a scan of each tensor. The answers are in once the journal has been settled.
std::shared_ptr<const Answers> start_reading(std::span<const at::Tensor> tensors,
                                             const OpInfo& reader, Purpose purpose);

/// Scans the losses before a backward pass frees what they were made from. If one is bad, what is
/// still alive of that is scanned too. A GPU decides this by itself, so nothing waits.
void scan_losses_before_backward(std::span<const at::Tensor> losses, const OpInfo& reader);

/// Waits for the scans that have been started, and traces the bad values that they have found.
void settle_journal();

/// Gives marks to tensors that are known to be bad. `purpose` says how much that may cost.
void trace_now(std::span<const at::Tensor> tensors, Purpose purpose);
/// Sees to it that a bad tensor has its marks, whenever the ops that made it are scanned.
void update_marks(const at::Tensor& tensor, Purpose purpose = Purpose::Upkeep);

/// Settles the journal and begins a new one, with a scan of what will outlive it. That always
/// includes `gradients` that an op has written since their last scan.
void end_journal(std::span<const at::Tensor> gradients = {});

/// The tests use this count of the journal's entries and deferred ops.
std::size_t journal_length();

using EntryTest = std::function<bool(const Entry&)>;

/// The living results of the first op of the journal that `matches`, and those of the latest.
std::vector<at::Tensor> first_results(const EntryTest& matches);
std::vector<at::Tensor> latest_results(const EntryTest& matches);

/// A non-finite value that has reached a kernel which asserts against it.
struct Rejection {
  OriginPtr origin;
  Kinds kinds;
  Context where;
  c10::Device device;
};

/// Settles the journal, as far as a dead context allows, and returns the first such value in it.
std::optional<Rejection> find_rejection();

}  // namespace torchblame::detail
