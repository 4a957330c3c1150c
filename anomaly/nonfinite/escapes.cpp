#include "anomaly/nonfinite/escapes.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <map>
#include <utility>

#include "anomaly/base/blocks.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/base/thread_state.h"
#include "anomaly/nonfinite/deferred/journal.h"
#include "anomaly/nonfinite/inspect.h"
#include "anomaly/nonfinite/marks.h"
#include "anomaly/tensors/storage_map.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxEscapingLines = 64;
constexpr std::size_t kMaxKeptOfLine = 16;

struct Escapes {
  std::map<std::uint64_t, Escape> by_line;
};
std::atomic<bool> any_escape{false};
std::atomic<std::uint64_t> latest_step_end{0};

[[maybe_unused]] const bool drops_parents_escapes = on_fork([] {
  if (any_escape.exchange(false)) abandon(*Locked<Escapes>());
});

struct BeingSaved : std::list<PendingInspection> {};

// `numpy()` copies nothing, so a loop may call it on one large table for each row that it reads.
// Each call then pays for a few kilobytes of the next scan.
struct Rescans {
  static constexpr std::int64_t kBytesForEachCall = 16384;

  // A new origin is news, and is scanned at once.
  bool may_scan(const Region& region, const OriginPtr& marked) {
    const std::int64_t bytes = region.end - region.begin;
    if (bytes <= kBytesForEachCall) return true;
    Debt& debt = debts.obtain(region.weak_storage());
    const std::uint64_t serial = marked ? marked->serial : debt.serial;
    debt.bytes = std::exchange(debt.serial, serial) == serial ? debt.bytes - kBytesForEachCall : 0;
    if (debt.bytes >= static_cast<std::int64_t>(
                          host_bytes_of(*static_cast<const c10::StorageImpl*>(region.storage))))
      return false;
    debt.bytes += bytes;
    return true;
  }

  struct Debt {
    std::int64_t bytes = 0;
    std::uint64_t serial = 0;
  };
  StorageMap<Debt> debts;
};

bool are_exits_watched() {
  return is_seeking_findings() && thread_state().unobserved_depth == 0 && !is_ignoring();
}

// In backward a NaN is either harm, which has its alarm, or a loss scaler's routine.
bool is_computed_forward(const OriginPtr& origin) {
  return origin && origin->blamed().how == HowBorn::Computed &&
         !origin->blamed().context.in_backward;
}

// An exit whose values were not scanned begins no escape, but may lead to the test of a known one.
void remember_escape(const OriginPtr& origin, FindingForm way, bool is_scanned = true) {
  if (!is_computed_forward(origin)) return;
  Exit exit{way, Trace::capture()};
  const Locked<Escapes> escapes;
  const std::uint64_t line = origin->blamed().context.stacks_hash();
  if ((!is_scanned || escapes->by_line.size() == kMaxEscapingLines) &&
      !escapes->by_line.contains(line))
    return;
  Escape& escape =
      escapes->by_line
          .try_emplace(line, Escape{.optimizer_steps = total_progress().optimizer_steps,
                                    .step_ended_at = latest_step_end})
          .first->second;
  if (std::ranges::count(escape.origins, origin) == 0) {
    if (escape.origins.size() == kMaxKeptOfLine) escape.origins.pop_back();
    escape.origins.push_back(origin);
  }
  if (escape.exits.size() < kMaxKeptOfLine &&
      std::ranges::count(escape.exits, exit.trace, &Exit::trace) == 0)
    escape.exits.push_back(std::move(exit));
  any_escape = true;
}

}  // namespace

void note_exit(const at::Tensor& tensor, FindingForm way, bool hold_nan) {
  const bool is_untraced = tensor.is_cpu() && is_cpu_journaled() && way != FindingForm::Item;
  if (!is_untraced && !may_be_marked(storage_of(tensor))) return;
  const auto memory = memory_of(tensor);
  if (!memory || !memory->is_floating()) return;
  if (way != FindingForm::Item && !are_exits_watched()) return;
  const OriginPtr marked = marks_in(memory->region)[kNaN];
  if (!is_untraced && !is_computed_forward(marked)) return;
  if (way == FindingForm::NumPy && memory->on_cpu() &&
      !per_thread<Rescans>().may_scan(memory->region, marked))
    return remember_escape(marked, way, false);
  if (memory->on_cpu() ? (scan_memory(*memory).kinds & kNaN) == 0 : !hold_nan) return;
  if (is_untraced) update_marks(tensor);
  if (is_seeking_findings() && !is_ignoring()) remember_escape(marks_in(memory->region)[kNaN], way);
}

void note_saving(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return note_exit(tensor, FindingForm::Save, false);
  if (!are_exits_watched() || !accelerator().can_scan(tensor.device())) return;
  static const OpInfo& reader = pseudo_op("torch.save");
  per_thread<BeingSaved>().emplace_back(std::span(&tensor, 1), reader);
}

void end_saving(bool has_saved) {
  BeingSaved all = std::exchange(per_thread<BeingSaved>(), {});
  if (all.empty() || !has_saved || !accelerator().has_alarming_scan()) return;
  for (PendingInspection& saved : all) {
    const Inspection inspection = saved.finish();
    for (const BadTensor& bad : inspection.bad)
      remember_escape(bad.origins[kNaN], FindingForm::Save);
  }
}

std::vector<Escape> take_escapes(std::int64_t age) {
  std::vector<Escape> due;
  if (!any_escape.load(std::memory_order_relaxed)) return due;
  const Locked<Escapes> escapes;
  std::erase_if(escapes->by_line, [&](const auto& each) {
    if (total_progress().optimizer_steps - each.second.optimizer_steps < age) return false;
    due.push_back(each.second);
    return true;
  });
  any_escape = !escapes->by_line.empty();
  std::ranges::sort(due, {}, [](const Escape& each) { return each.origins.front()->serial; });
  return due;
}

void note_step_ended() {
  latest_step_end.store(next_tick(), std::memory_order_relaxed);
}

}  // namespace torchblame::detail
