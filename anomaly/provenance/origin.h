#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "anomaly/ops/op_info.h"
#include "anomaly/stacks/trace.h"
#include "exceptions/facts.h"

namespace torchblame::detail {

/// Where a node was made. A node made in backward has a parent: the node that was running then.
struct Lineage {
  Trace trace;
  std::shared_ptr<const Lineage> parent;
};

/// The samples that a loader put into one batch.
struct Batch {
  std::vector<std::string> indices;
};

/// Where and when an op ran.
struct Context {
  Trace live;
  bool in_backward = false;
  Lineage node;  ///< In backward, where the running node was made.
  std::string node_name;
  std::uint64_t node_sequence = 0;
  std::optional<std::int64_t> step;
  std::int64_t backward_calls = 0;  ///< Begun so far.
  std::int64_t optimizer_steps = 0;
  std::shared_ptr<const Batch> batch;
};

/// What one line has done with one kind of value so far.
struct Site {
  std::atomic<std::uint32_t> healthy_steps{0};
  std::atomic<std::uint32_t> births{0};  ///< Since it last did harm.
  std::atomic<bool> active{false};       ///< In the step under way.
};

enum class Source : std::uint8_t {
  Computed,
  Literal,   ///< An argument of `masked_fill`, `full`, `where` and the like.
  Outside,   ///< It was already in a tensor when an op first read that.
  Received,  ///< Through a collective, from another rank.
};

/// What a loader knows about a value in its batch.
struct LoaderNote {
  std::vector<std::string> samples;
  std::optional<Report> from_worker;  ///< The birth, if that was in another process.
};

struct Origin;
using OriginPtr = std::shared_ptr<const Origin>;

/// The birth of a kind of non-finite value. It lives as long as any storage holds its offspring.
struct Origin {
  Kind kind = kNaN;
  Source source = Source::Computed;
  std::uint64_t serial = 0;
  /// Null for a value from outside that no op has read yet.
  const OpInfo* op = nullptr;
  Context context;
  /// For a value from outside, `result` describes the tensor that held it.
  OpFacts facts;
  const void* holder = nullptr;  ///< That tensor's storage, which may have a name.
  /// The Inf that this was made from. It takes the blame, unless it was a mask.
  OriginPtr cause;
  bool cause_is_mask = false;
  bool looks_like_mask = false;
  std::shared_ptr<Site> site;
  std::shared_ptr<const LoaderNote> loader;
  mutable std::atomic<std::uint64_t> reported_in{
      0};  ///< The `Progress::round` of its latest alarm.
  mutable std::atomic<const void*> damaged{
      nullptr};  ///< A storage of lasting state that it has reached.

  const Origin& blamed() const { return cause && !cause_is_mask ? cause->blamed() : *this; }
};

/// One origin, or none, for each of NaN, +inf and -inf.
class Origins {
 public:
  OriginPtr& operator[](Kind kind) { return slots_[kind / 2]; }
  const OriginPtr& operator[](Kind kind) const { return slots_[kind / 2]; }
  Kinds kinds() const;
  /// Keeps the likelier culprit of `origin` and the one held.
  void offer(Kind kind, const OriginPtr& origin);
  /// The likeliest culprit among `kinds`.
  OriginPtr best(Kinds kinds = kAllKinds) const;

 private:
  std::array<OriginPtr, 3> slots_;
};

/// Computed before deliberate, then a line that is new to this kind of value, then the earliest.
bool is_likelier(const Origin& a, const Origin& b);

/// A new origin, with its site and its place in time.
std::shared_ptr<Origin> make_origin(Kind kind, Source source, const OpInfo* op, Context context);

/// A copy of `origin` that also says which samples it concerns.
OriginPtr with_note(const Origin& origin, std::shared_ptr<const LoaderNote> note);

/// Notes that values from `origin` are in use during the step under way.
void note_in_use(const Origin& origin);

/// Ends a step. If it was healthy, the lines that made non-finite values in it become routine.
void end_step(bool healthy);

}  // namespace torchblame::detail
