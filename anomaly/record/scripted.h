#pragma once

#include <string>

namespace torchblame::detail {

/// The op whose derivative TorchScript is running on this thread, or nothing. One node stands for a
/// whole scripted graph, so its name does not tell.
[[gnu::cold]] std::string scripted_derivative();

}  // namespace torchblame::detail
