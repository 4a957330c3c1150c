#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "exceptions/report/death.h"
#include "exceptions/report/fixed.h"
#include "exceptions/report/frames.h"
#include "exceptions/report/job_record.h"

// The layout of the file that a watched process maps, and that is read after its death. It holds no
// pointer, all zeros are its empty state, and writing to it allocates nothing.

namespace torchblame::detail {

struct RecordedFrame {
  PathText file;
  NameText function;
  int line;
  int offset;  ///< This counts the bytes of code before the instruction.
  int column;  ///< This and the next are negative where they are not known.
  int end_column;
  Owner owner;
  Role role;
  std::uint16_t torch_frames_inside;  ///< This many were left out before the next that is kept.
};

/// Only the frames that can be blamed or that have a role are kept.
struct RecordedStack {
  FixedList<RecordedFrame, 24> frames;  ///< The innermost comes first.
  bool has_module;
  PathText module;
};

struct RecordedOperand {
  NameText argument;
  NameText dtype;
  NameText device;
  FixedList<std::int64_t, 16> shape;
  Flaw flaw;
  std::int64_t found;
  std::int64_t limit;
  RecordedStack maker;
};

/// What a thread is doing now.
struct RecordedThread {
  std::int32_t id;  ///< The entry is free if this is 0.
  std::uint32_t ops;
  std::array<char, 48> op;  ///< The name ends at a zero, so none is running if that is the first.
  bool is_fetching;
  double fetching_since;
  std::int64_t sample_count;
  FixedList<std::int64_t, 32> samples;
};

struct NativeFrame {
  PathText library;
  PathText symbol;
};

/// A crash in the C or the C++ runtime is the fault of whoever has called that.
inline bool is_runtime_library(std::string_view path) {
  const std::string_view name = path.substr(path.rfind('/') + 1);
  return std::ranges::any_of(
      std::array{"libc.", "libc-", "libm.", "libpthread", "libstdc++", "libgcc_s", "ld-linux"},
      [&](std::string_view start) { return name.starts_with(start); });
}

/// All of this is written only as a signal ends the process.
struct RecordedSignal {
  int number;
  double time;
  Sender sender;
  std::int32_t sending_process;
  bool has_address;
  std::uint64_t address;
  AddressIn address_in;
  PathText mapped_file;
  FixedList<NativeFrame, 16> native_frames;  ///< The innermost comes first.
  bool is_in_torchblame;
  PathText uncaught;
  bool is_parallel;

  // The rest is about one thread.
  std::int32_t thread;
  bool is_of_crash;  ///< That thread has crashed, or had started the op that has.
  bool is_compiled;
  bool in_backward;
  bool has_step;
  std::int64_t step;
  bool has_sample;
  std::int64_t sample;
  NameText node;
  RecordedStack running;
  RecordedStack forward;  ///< The running node was made here.
  FixedList<RecordedOperand, 3> operands;
  RecordedStack flawed_at;  ///< This line, which ran no op, has given the first operand its flaw.
};

struct RecordedSpike {
  std::int64_t backward_call;  ///< There has been none if this is 0.
  double loss;
  double usual;
  FixedList<NameText, 8> samples;
  std::int64_t unlisted_samples;
};

/// Times are seconds on the machine's monotonic clock.
struct ProcessRecord {
  static constexpr std::uint64_t kFormat = 0x74626c616d650002;

  std::uint64_t format;
  std::int32_t process;
  bool is_first_process;
  bool is_worker;
  bool has_rank;
  std::int64_t rank;
  FixedText<16380> about;  ///< The launcher says here, in JSON, which process of which run this is.

  std::int64_t backward_calls;
  std::int64_t optimizer_steps;
  bool has_step;
  std::int64_t step;
  std::int32_t training_thread;  ///< It is 0 until there is a backward call, a step or a batch.
  double active_at;
  double longest_pause;
  FixedList<double, 32> losses;
  RecordedSpike spike;
  std::array<RecordedThread, 64> threads;

  std::int64_t size;     ///< This is the memory that no file backs, at the latest look.
  std::int64_t request;  ///< An op that has asked for this many bytes has not finished.
  RecordedStack requested_at;
  double grows_until;      ///< The process counts as growing until then.
  std::int64_t most_size;  ///< This would have reached the limit of memory, or is 0 if not known.
  std::int64_t kills_for_memory;
  FixedText<49148> search;  ///< This is the report of the latest search for holders, in JSON.

  RecordedSignal signal;

  bool has_job;  ///< The file ends after this until the process needs the rest.
  JobRecord job;
};

inline constexpr std::size_t kShortRecordBytes = offsetof(ProcessRecord, job);

}  // namespace torchblame::detail
