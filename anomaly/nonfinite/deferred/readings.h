#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>

#include "anomaly/nonfinite/deferred/entry.h"

// Chooses the tensors that are scanned.

namespace torchblame::detail {

/// Starts a scan of each tensor, and returns an entry that stands for that.
std::unique_ptr<Entry> read_tensors(std::span<const at::Tensor> tensors, const OpInfo& reader,
                                    Purpose purpose, Ticket gate = 0);

/// Starts the scans that an op gets as it runs, if it gets any.
void scan_with_op(Entry& entry, const Call& call);

/// The tensors that ops have used after a tick and that are still alive, apart from the weights.
/// The ops are those of `entries` and the deferred ones in the log, as for `find_survivors`.
std::vector<at::Tensor> living_tensors(const Entries& entries, std::uint64_t after);

/// The weights to scan after an optimizer's step.
std::vector<at::Tensor> without_large_tables(std::span<const at::Tensor> weights);

/// What the ops of a journal have written, and what will outlive it without having been scanned.
struct Survivors {
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> others;
};

/// Finds the survivors that are worth a scan, and notes the last write to each of the rest.
Survivors find_survivors(const Entries& entries, std::span<const at::Tensor> gradients);

}  // namespace torchblame::detail
