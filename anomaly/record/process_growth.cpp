#include "anomaly/record/process_growth.h"

#include <array>
#include <atomic>

#include "anomaly/base/own_record.h"
#include "anomaly/base/record_memory.h"

namespace torchblame::detail {
namespace {

constexpr double kSecondsBetweenLooks = 0.01;

struct HighMark {
  std::atomic<std::int64_t> size{0};
  std::atomic<double> next_look{0};
};

std::array<HighMark, 2> high_marks;
std::atomic<void (*)(Lull)> react_to_growth{nullptr};

HighMark& mark_for(Lull when) {
  return high_marks.at(static_cast<std::size_t>(when));
}

}  // namespace

void watch_growth(void (*react)(Lull)) {
  for (HighMark& mark : high_marks) mark.size = 0;
  react_to_growth = react;
}

void set_growth_mark(Lull when, std::int64_t size) {
  mark_for(when).size = size;
}

void look_for_growth(Lull when) {
  ProcessRecord* record = own_record();
  const auto react = react_to_growth.load();
  if (record == nullptr || react == nullptr) return;
  note_activity(*record);
  HighMark& mark = mark_for(when);
  if (record->active_at < mark.next_look.load(std::memory_order_relaxed)) return;
  mark.next_look = record->active_at + kSecondsBetweenLooks;
  const std::int64_t size = process_size().own;
  if (record->request == 0) record->size = size;
  if (size > mark.size) react(when);
}

}  // namespace torchblame::detail
