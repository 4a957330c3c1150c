#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "anomaly/ops/op_info.h"
#include "anomaly/stacks/context.h"
#include "exceptions/report/diagnosis.h"
#include "exceptions/report/facts.h"

namespace torchblame::detail {

/// What one line has done with one kind of value so far.
struct LineHistory {
  std::atomic<std::uint32_t> healthy_steps{0};
  std::atomic<std::uint32_t> births{0};  ///< Since it last did harm.
  std::atomic<bool> active{false};       ///< In the step under way.
};

enum class HowBorn : std::uint8_t {
  Computed,
  Literal,   ///< An argument of `masked_fill`, `full`, `where` and the like.
  Outside,   ///< The value was already in a tensor when an op first read that.
  Received,  ///< Through a collective, from another rank.
  Untraced,  ///< On a device whose ops we cannot scan.
  Replayed,  ///< Inside the replay of a CUDA graph.
};

/// A moment at which the program has looked at a non-finite value.
struct Look {
  enum class Way : std::uint8_t {
    Read,  ///< The op took the value out of torch, perhaps only to print it.
    Test,
    Repair,
  };
  Way way;
  bool at_scalar;
  Trace trace;
  std::uint64_t tick;
  bool tells_nan;  ///< Unlike `x < best`, the op is there to find NaNs or to leave them out.
  bool is_at_marks = true;  ///< If not, its values had not been scanned, and may have been any.
};

/// What a loader knows about a value in its batch.
struct LoaderNote {
  std::vector<std::string> samples;
  std::optional<Diagnosis> from_worker;  ///< The birth, if that was in another process.
  bool has_left_worker = false;
  std::shared_ptr<const BatchSource> source;
};

/// What stands against a birth that is only the likeliest one.
struct Doubt {
  std::vector<Context> rivals;  ///< The likeliest comes first.
  bool may_be_older = false;    ///< The value may have been made before any op that is known.
};

struct Origin;
using OriginPtr = std::shared_ptr<const Origin>;

/// What was known when a non-finite value was born. It is apart from `Origin` so that it can be
/// copied whole.
struct BirthRecord {
  NonFinite kind = kNaN;
  HowBorn how = HowBorn::Computed;
  std::uint64_t serial = 0;    ///< An earlier birth has a lower number.
  const OpInfo* op = nullptr;  ///< The op is null for a value from outside that no op has read yet.
  Context context;
  OpFacts facts;       ///< For a value from outside, `result` describes the tensor that held it.
  WeakStorage holder;  ///< This is that tensor's storage, which may have a name.
  OriginPtr
      cause;  ///< The value was made from this Inf, which takes the blame unless it is a mask.
  bool cause_is_mask = false;
  bool looks_like_mask = false;
  std::shared_ptr<LineHistory> history;
  std::shared_ptr<const LoaderNote> loader;
  std::shared_ptr<const Doubt> doubt;
};

inline constexpr std::int64_t kNeverReported = -1;

/// The birth of a kind of non-finite value. It lives while any storage holds a value made from it.
struct Origin : BirthRecord {
  Origin() = default;
  explicit Origin(const BirthRecord& record) : BirthRecord(record) {}

  const Origin& blamed() const { return cause && !cause_is_mask ? cause->blamed() : *this; }

  /// The process had begun this many backward calls at the latest alarm about the value.
  mutable std::atomic<std::int64_t> reported_in{kNeverReported};
  /// The value was in a loss or a gradient, so that the alarms decide about it.
  mutable std::atomic<bool> has_reached_backward{false};
  /// These two are known only as the second run of a compiled graph ends, and not at a report.
  mutable std::atomic<bool> is_in_unselected_branch{false};
  mutable std::atomic<bool> may_have_other_numbers{false};
  /// The value reached this storage of lasting state first. Only the audit touches it, under its
  /// lock.
  mutable WeakStorage first_damaged;
  /// Only `looks.cpp` touches these, under its lock.
  mutable std::vector<Look> looks;
};

/// One origin, or none, for each of NaN, +inf and -inf.
class Origins {
 public:
  OriginPtr& operator[](NonFinite kind) { return slots_[kind / 2]; }
  const OriginPtr& operator[](NonFinite kind) const { return slots_[kind / 2]; }
  Kinds kinds() const;
  /// Keeps the likelier culprit of `origin` and the one held.
  void offer(NonFinite kind, const OriginPtr& origin);
  void offer(const Origins& others);
  /// The likeliest culprit among `kinds`.
  OriginPtr best(Kinds kinds = kAllKinds) const;

 private:
  std::array<OriginPtr, 3> slots_;
};

/// Computed before deliberate, then a line that is new to this kind of value, then the earliest.
bool is_likelier(const Origin& a, const Origin& b);

/// True for a value that was computed or has arrived, on a line that is new to its kind.
bool is_unexpected(const Origin& origin);

/// A new origin, with its history and its place in time.
std::shared_ptr<Origin> make_origin(NonFinite kind, HowBorn how, const OpInfo* op, Context context);

/// A copy of `origin` that also says which samples it concerns.
OriginPtr with_note(const Origin& origin, std::shared_ptr<const LoaderNote> note);

/// Notes that values from `origin` are in use during the step under way.
void note_in_use(const Origin& origin);

/// Ends a step. If it was healthy, the lines that made non-finite values in it become routine.
void end_step(bool healthy);

/// From now on no line is routine, and earlier births are not offered as the cause of an exception.
void forget_births();
bool is_of_this_run(const Origin& origin);

}  // namespace torchblame::detail
