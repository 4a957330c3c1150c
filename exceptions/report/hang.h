#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "exceptions/report/fields.h"

// What is known of a job that has stood still.

namespace torchblame::detail {

enum class Standstill : std::uint8_t {
  Mismatch,   ///< The ranks have made different calls of one number.
  Deadlock,   ///< Each of some ranks waits for the next of them.
  Departure,  ///< A rank waits for one that has ended well.
  Absence,    ///< A rank waits for one that is alive, or of which nothing is known.
  Agreement,  ///< All ranks have made the same calls.
  Loader,     ///< A process without waiting peers waits for a loader's worker.
};

/// What has ended the wait.
enum class WaitEnd : std::uint8_t { NotYet, Timeout, LostPeer, Abort, Interrupt, Sigterm, Kill };

enum class Difference : std::uint8_t { Op, Size, Dtype, Root };

struct CallFacts {
  std::string op;
  std::string dtype;
  std::optional<std::vector<std::int64_t>> shape;
  std::int64_t bytes = 0;
  std::optional<std::int64_t> peer;  ///< This is the root, the source or the destination.
  TORCHBLAME_FIELDS(op, dtype, shape, bytes, peer)
};

enum class Doing : std::uint8_t {
  Waiting,
  HasCalled,  ///< Its call has no counterpart, and it was not seen to stand in that.
  Standing,
  Moving,  ///< It makes no call, but goes from function to function.
  AwaitingWorker,
  Unseen,  ///< Only the line of its last op is known.
  Ended,
  Failed,
  Silent,  ///< It has given no account.
};

/// Some ranks that are alike.
struct Party {
  std::vector<std::int64_t> ranks;
  Doing doing = Doing::Waiting;
  std::optional<CallFacts> call;
  std::int64_t least_backward_calls = 0;
  std::int64_t most_backward_calls = 0;
  TORCHBLAME_FIELDS(ranks, doing, call, least_backward_calls, most_backward_calls)
};

enum class ForkKind : std::uint8_t { Branch, Handler, Loop };

/// A rank has taken a branch, come into a handler or begun a round at least this often.
struct Times {
  std::int64_t rank = 0;
  std::int64_t count = 0;
  bool is_exact = false;
  TORCHBLAME_FIELDS(rank, count, is_exact)
};

/// A statement that decides whether a collective is called.
struct Fork {
  ForkKind kind = ForkKind::Branch;
  Times more;
  Times fewer;
  bool has_left = false;  ///< The rank with fewer rounds has left the loop more often.
  bool runs_op = false;
  TORCHBLAME_FIELDS(kind, more, fewer, has_left, runs_op)
};

/// A line that the blamed fork governs, and from which two ranks have made different numbers of
/// calls.
struct UnequalCalls {
  std::string op;
  Times more;
  Times fewer;
  TORCHBLAME_FIELDS(op, more, fewer)
};

/// Why a line is blamed for a hang.
enum class HangLine : std::uint8_t {
  None,
  Fork,
  SizeOrigin,
  Call,
  CallOfSubgroup,  ///< Just the ranks that have made the call are a smaller group.
  Stuck,
  StuckWorker,
};

struct HangFacts {
  Standstill standstill = Standstill::Absence;
  WaitEnd end = WaitEnd::NotYet;
  double seconds = 0;
  bool is_notice = false;           ///< The wait may yet end well, so this is only one line.
  std::vector<std::int64_t> group;  ///< The list is empty for the group of all ranks.
  std::int64_t number = 0;          ///< This counts the calls of that group.
  Difference difference = Difference::Op;
  /// These have made the different calls, or wait and are waited for.
  std::vector<Party> sides;
  std::vector<Party> parties;  ///< These are all ranks, by where they are.
  std::int64_t unlisted_ranks = 0;
  HangLine line = HangLine::None;
  bool is_certain = false;
  std::vector<Fork> forks;  ///< The likeliest comes first.
  std::int64_t unlisted_forks = 0;
  std::optional<UnequalCalls> unequal_calls;
  std::int64_t unlisted_samples = 0;
  TORCHBLAME_FIELDS(standstill, end, seconds, is_notice, group, number, difference, sides, parties,
                    unlisted_ranks, line, is_certain, forks, unlisted_forks, unequal_calls,
                    unlisted_samples)
};

}  // namespace torchblame::detail
