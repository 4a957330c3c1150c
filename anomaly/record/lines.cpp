#include "anomaly/record/lines.h"

#include <atomic>
#include <utility>

#include "anomaly/stacks/sketch.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxKnownStacks = 32768;
constexpr std::uint32_t kNoName = ~0U;

// Many stacks have the same lines, as they differ only in their modules.
struct KnownLines : RecordMap<std::uint64_t, LineId> {};

// A stack's own note of its line holds only if its upper half is this.
std::atomic<std::uint32_t> lines_edition{1};
std::atomic<const ThreadState*> followed_state{nullptr};
std::atomic<const void*> followed_handle{nullptr};

[[maybe_unused]] const bool forgets_lines_of_parent = on_fork([] {
  ++lines_edition;
  followed_state = nullptr;
  followed_handle = nullptr;
  abandon(*Locked<KnownLines>());
});

std::string_view name_at(const JobRecord& job, std::uint32_t position) {
  const std::string_view rest = job.names.view().substr(position);
  return rest.substr(0, rest.find('\0'));
}

// The end of a longer name serves as well.
std::uint32_t add_name(JobRecord& job, std::string_view name) {
  const std::string ended = std::string(name) + '\0';
  const std::string_view known = job.names.view();
  if (const std::size_t found = known.find(ended); found != std::string_view::npos) return found;
  if (known.size() + ended.size() > job.names.capacity()) return kNoName;
  job.names.append(ended);
  return known.size();
}

LineId callee_of(JobRecord& job, LineId caller, const RecordedFrame& frame) {
  const std::span lines = job.lines.items();
  LineId& first = caller == 0 ? job.first_outermost : lines[caller - 1].first_callee;
  for (LineId id = first; id != 0; id = lines[id - 1].next_of_caller) {
    const RecordedLine& known = lines[id - 1];
    if (known.offset == frame.offset && known.line == frame.line &&
        name_at(job, known.file) == frame.file.view() &&
        name_at(job, known.function) == frame.function.view())
      return id;
  }
  const RecordedLine line{.caller = caller,
                          .next_of_caller = first,
                          .is_users = frame.owner == Owner::User,
                          .file = add_name(job, frame.file.view()),
                          .function = add_name(job, frame.function.view()),
                          .line = frame.line,
                          .column = frame.column,
                          .end_column = frame.end_column,
                          .offset = frame.offset};
  if (job.lines.is_full() || line.file == kNoName || line.function == kNoName) return 0;
  job.lines.push_back(line);
  return first = static_cast<LineId>(lines.size() + 1);
}

[[gnu::noinline, gnu::cold]] LineId find_line(const Trace& stack) {
  const std::uint64_t hash = stack.hash_of_lines();
  if (const Locked<KnownLines> known; known->contains(hash)) return known->at(hash);
  const LineId line = line_of(sketch_of(stack));
  const Locked<KnownLines> known;
  if (known->size() >= kMaxKnownStacks) known->clear();
  return (*known)[hash] = line;
}

void count_edge(JobRecord& job, LineId from, LineId to, bool is_doubtful) {
  constexpr std::uint32_t kSpread = 0x9e3779b1;
  for (std::size_t slot = (((std::uint32_t{from} << 16U) | to) * kSpread) >> 16U;; ++slot) {
    RecordedEdge& edge = job.edges[slot % job.edges.size()];
    if (edge.to == 0) [[unlikely]] {
      if (job.edge_count >= job.edges.size() / 4 * 3) break;
      ++job.edge_count;
      edge = {from, to, is_doubtful};
    }
    if (edge.from != from || edge.to != to || edge.is_doubtful != is_doubtful) continue;
    ++edge.count;
    return;
  }
  job.has_lost_edges = true;
}

// One call may run many ops, so a line can only have begun anew if it runs its first one again.
void go_to(JobRecord& job, LineId line, const void* op, bool comes_once) {
  if (line == 0) return;
  const LineId from = std::exchange(job.last_line, line);
  const auto name = reinterpret_cast<std::uintptr_t>(op);
  if (from != line) job.first_op = name;
  if (from != 0 && name == job.first_op) count_edge(job, from, line, from == line && !comes_once);
}

JobRecord* job_to_count_in() {
  JobRecord* job = own_job();
  ThreadState& thread = thread_state();
  thread.counts_lines &= job != nullptr && job->leaving == Leaving::NotYet &&
                         followed_state.load(std::memory_order_relaxed) == &thread;
  return thread.counts_lines ? job : nullptr;
}

}  // namespace

LineId line_of(const Sketch& stack) {
  JobRecord* job = own_job();
  if (job == nullptr) return 0;
  const Locked<KnownLines> lock;
  LineId line = 0;
  for (const RecordedFrame& frame : stack) {
    line = callee_of(*job, line, frame);
    job->has_lost_edges |= line == 0;
    if (line == 0) break;
  }
  return line;
}

LineId line_of(const Trace& stack) {
  if (!stack) return 0;
  const std::uint32_t edition = lines_edition.load(std::memory_order_relaxed) << 16U;
  std::uint32_t note = stack.node()->recorded_line.load(std::memory_order_relaxed);
  if ((note & ~0xffffU) != edition) [[unlikely]]
    stack.node()->recorded_line = note = edition | find_line(stack);
  return static_cast<LineId>(note);
}

void follow_this_thread() {
  ThreadState& thread = thread_state();
  const JobRecord* job = own_job();
  thread.counts_lines = job != nullptr && job->ranks > 0;
  followed_state = &thread;
  if (FrameSource* source = current_frame_source()) followed_handle = source->own_thread();
}

const void* followed_thread() {
  return followed_handle;
}

[[gnu::hot, gnu::noinline]] void count_line(const Trace& stack, const void* op, bool is_test) {
  if (JobRecord* job = job_to_count_in()) go_to(*job, line_of(stack), op, is_test);
}

void count_batch() {
  JobRecord* job = job_to_count_in();
  const LineId caller = job == nullptr ? 0 : line_of(Trace::capture());
  if (caller == 0) return;
  RecordedFrame batch{.owner = Owner::User};
  batch.function.set("<batch>");
  const Locked<KnownLines> lock;
  go_to(*job, callee_of(*job, caller, batch), nullptr, true);
}

void forget_lines() {
  ++lines_edition;
  Locked<KnownLines>()->clear();
}

}  // namespace torchblame::detail
