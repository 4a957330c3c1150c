#pragma once

#include <cstdint>

// Notices when the process has grown, at next to no cost to one that has not.

namespace torchblame::detail {

/// The memory within a step rises and falls with its graph, so it has a high mark of its own.
enum class Lull : std::uint8_t { BetweenSteps, WithinStep };

/// `react` is called each time that the process is larger than its mark, and should raise that.
/// It may be called from inside an op, and so must not wait for anything.
void watch_growth(void (*react)(Lull));
void set_growth_mark(Lull when, std::int64_t size);

/// Reads the size of the process, unless that has just been done.
void look_for_growth(Lull when);

}  // namespace torchblame::detail
