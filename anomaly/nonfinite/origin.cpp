#include "anomaly/nonfinite/origin.h"

#include <tuple>
#include <unordered_map>
#include <utility>

#include "anomaly/base/process_end.h"
#include "anomaly/base/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxLines = 8192;

struct LineHistories {
  std::unordered_map<std::uint64_t, std::shared_ptr<LineHistory>> by_key;
  std::vector<std::shared_ptr<LineHistory>> active;
};

std::atomic<std::uint64_t> next_serial{1};
std::atomic<std::uint64_t> first_serial_of_run{0};

std::shared_ptr<LineHistory> history_of(const Origin& origin) {
  const std::uint64_t key = origin.context.stacks_hash() +
                            reinterpret_cast<std::uintptr_t>(origin.op) + origin.kind +
                            (static_cast<std::uint64_t>(origin.how) << 56);
  const Locked<LineHistories> histories;
  if (histories->by_key.size() >= kMaxLines) histories->by_key.clear();
  std::shared_ptr<LineHistory>& history = histories->by_key[key];
  if (!history) history = std::make_shared<LineHistory>();
  return history;
}

int suspicion_rank(const Origin& origin) {
  const bool routine =
      origin.looks_like_mask || (origin.history && origin.history->healthy_steps > 0);
  switch (origin.how) {
    case HowBorn::Computed:
      return routine ? 2 : 0;
    case HowBorn::Outside:
      return routine ? 4 : 1;
    case HowBorn::Received:
    case HowBorn::Untraced:
    case HowBorn::Replayed:
      return 3;
    case HowBorn::Literal:
      break;
  }
  return 5;
}

}  // namespace

Kinds Origins::kinds() const {
  Kinds present = 0;
  for (const NonFinite kind : kEachKind) {
    if ((*this)[kind]) present |= kind;
  }
  return present;
}

void Origins::offer(NonFinite kind, const OriginPtr& origin) {
  OriginPtr& held = (*this)[kind];
  if (origin && (!held || is_likelier(*origin, *held))) held = origin;
}

void Origins::offer(const Origins& others) {
  for (const NonFinite kind : kEachKind) offer(kind, others[kind]);
}

OriginPtr Origins::best(Kinds kinds) const {
  OriginPtr winner;
  for (const NonFinite kind : kEachKind) {
    const OriginPtr& origin = (*this)[kind];
    if ((kinds & kind) != 0 && origin && (!winner || is_likelier(*origin, *winner)))
      winner = origin;
  }
  return winner;
}

bool is_likelier(const Origin& a, const Origin& b) {
  return std::tuple(suspicion_rank(a.blamed()), a.blamed().serial) <
         std::tuple(suspicion_rank(b.blamed()), b.blamed().serial);
}

bool is_unexpected(const Origin& origin) {
  return suspicion_rank(origin.blamed()) <= 1;
}

std::shared_ptr<Origin> make_origin(NonFinite kind, HowBorn how, const OpInfo* op,
                                    Context context) {
  if (kind == kNaN || how == HowBorn::Computed) expect_last_words();
  auto origin = std::make_shared<Origin>();
  origin->kind = kind;
  origin->how = how;
  origin->serial = next_serial.fetch_add(1, std::memory_order_relaxed);
  origin->op = op;
  origin->context = std::move(context);
  if (op != nullptr && (how == HowBorn::Computed || how == HowBorn::Outside)) {
    origin->history = history_of(*origin);
  }
  return origin;
}

OriginPtr with_note(const Origin& origin, std::shared_ptr<const LoaderNote> note) {
  auto copy = std::make_shared<Origin>(static_cast<const BirthRecord&>(origin));
  if (origin.cause && !origin.cause_is_mask) copy->cause = with_note(*origin.cause, note);
  copy->loader = std::move(note);
  return copy;
}

void note_in_use(const Origin& origin) {
  const std::shared_ptr<LineHistory>& history = origin.blamed().history;
  if (!history || history->active.load(std::memory_order_relaxed)) return;
  const Locked<LineHistories> histories;
  if (histories->active.size() < kMaxLines && !history->active.exchange(true)) {
    histories->active.push_back(history);
  }
}

void end_step(bool healthy) {
  const Locked<LineHistories> histories;
  for (const auto& history : histories->active) {
    history->active = false;
    if (healthy) ++history->healthy_steps;
  }
  histories->active.clear();
}

void forget_births() {
  first_serial_of_run = next_serial.load();
  end_step(false);
  Locked<LineHistories>()->by_key.clear();
}

bool is_of_this_run(const Origin& origin) {
  return origin.serial >= first_serial_of_run;
}

}  // namespace torchblame::detail
