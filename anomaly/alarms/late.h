#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>

// A GPU runs behind the host, so the verdict on a backward pass is put off until the optimizer
// needs it.

namespace torchblame::detail {

/// Has `conclude` called once the journal has ended, on this thread or at the end of the scope.
/// `is_overdue` says that the step has ended without any optimizer.
void put_off(std::function<void()> conclude, std::function<bool()> is_overdue);
bool is_any_put_off_overdue();

std::size_t count_put_off();

/// Ends the journal, which waits once, and concludes in order what this thread or any has put off.
/// After an alarm that is raised, the rest is dropped: those steps ran on what it has spoiled.
void conclude_put_off(bool of_all_threads, std::span<const at::Tensor> gradients = {});

}  // namespace torchblame::detail
