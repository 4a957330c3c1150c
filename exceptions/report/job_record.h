#pragma once

#include <array>
#include <cstdint>

#include "exceptions/report/fixed.h"

// The part of a process's record from which a hang is explained. Only a rank has it, and a process
// that has stalled in a loader.

namespace torchblame::detail {

/// This counts a record's lines from 1. It is 0 for a stack that has no line of the program's.
using LineId = std::uint16_t;

/// One instruction, as reached from one chain of calls. Frames that cannot be blamed are left out.
struct RecordedLine {
  LineId caller;
  LineId first_callee;
  LineId next_of_caller;
  bool is_users;
  std::uint32_t file;  ///< This and the next are positions in `JobRecord::names`.
  std::uint32_t function;
  int line;
  int column;
  int end_column;
  int offset;
};

/// An op on one line has been followed this often by one on another.
struct RecordedEdge {
  LineId from;
  LineId to;         ///< The entry is free if this is 0.
  bool is_doubtful;  ///< A line has run its first op again, which one call of it may do too.
  std::uint64_t count;
};

struct RecordedGroup {
  NameText name;
  PathText members;  ///< This is JSON, and is empty for a group whose making was not seen.
  int size;
  int own_rank;
  double timeout;
  std::uint64_t calls_in_backward;
};

enum class Direction : std::uint8_t { All, Send, Receive };

/// The calls that pair up by their numbers: a group's collectives, or those to or from one peer.
struct RecordedChannel {
  std::uint16_t group;
  Direction direction;
  int peer;  ///< This is a rank of the group, or negative for any.
  std::uint64_t count;
};

using ShortText = FixedText<20>;

/// One line has called one op this often on one channel.
struct RecordedSite {
  ShortText op;
  std::uint16_t channel;
  LineId line;
  std::uint64_t count;
};

struct RecordedCall {
  static constexpr std::size_t kMaxDims = 5;

  std::uint64_t number;  ///< This counts the calls of its channel from 1.
  std::uint16_t site;
  bool is_blocking;  ///< The call returns only once it is complete.
  bool is_on_device;
  int root;  ///< This and the next are negative where the ranks need not agree on one.
  std::int64_t bytes;
  ShortText dtype;
  bool has_shape;
  FixedList<std::int64_t, kMaxDims> shape;
};

/// How a rank has left its job.
enum class Leaving : std::uint8_t {
  NotYet,
  Well,
  Failed,
  GaveUp,  ///< Its wait for others has ended in an error.
  Interrupted,
};

/// Where a thread that makes no progress was last seen.
struct Standing {
  LineId line;
  std::uint64_t calls;  ///< The process had made this many by then.
  double seen_at;
  double since;     ///< It has been in that function at each look from then on.
  bool is_in_c10d;  ///< Its innermost frame is one in which torch waits for other ranks.
  bool has_sample;
  std::int64_t sample;
};

struct JobRecord {
  PathText key;  ///< It is the same for all ranks of one job, and empty in any other process.
  int ranks;
  double joined_at;
  Leaving leaving;
  double left_at;
  double active_at_leaving;

  FixedText<65532> names;  ///< Each of them ends with a zero.
  LineId first_outermost;
  FixedList<RecordedLine, 6144> lines;
  LineId last_line;
  std::uintptr_t first_op;  ///< This tells the op with which that line has begun from others.
  std::uint32_t edge_count;
  std::array<RecordedEdge, 8192> edges;
  bool has_lost_edges;

  FixedList<RecordedGroup, 64> groups;
  FixedList<RecordedChannel, 512> channels;
  FixedList<RecordedSite, 1024> sites;
  bool has_lost_calls;
  std::uint64_t call_count;
  double called_at;
  std::array<RecordedCall, 1024> calls;  ///< The latest are kept, in a ring.
  std::uint64_t traced_call;  ///< The operand of this call has its sizes from these lines.
  std::array<LineId, RecordedCall::kMaxDims> size_origins;

  Standing standing;
  FixedText<16380> awaited_worker;  ///< This is the account of a worker that keeps it waiting.
  double awaited_at;
};

}  // namespace torchblame::detail
