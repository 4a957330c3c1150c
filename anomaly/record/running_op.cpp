#include "anomaly/record/running_op.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "anomaly/base/blocks.h"
#include "anomaly/base/progress.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/stacks/sketch.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kLargeRequest = 64 << 20;
constexpr std::uint32_t kOpsPerReadingOfClock = 16;

std::atomic<const ThreadState*> requester{nullptr};
std::atomic<std::int64_t> survived_size{0};

[[maybe_unused]] const bool forgets_request = on_fork([] { requester = nullptr; });

// A request that a process has survived in earlier steps is no reason for its death.
[[gnu::noinline, gnu::cold]] void note_request(std::int64_t bytes) {
  ProcessRecord* record = own_record();
  if (record == nullptr || !is_scanning_ops() || thread_state().recorded == nullptr) return;
  const std::int64_t size = process_size().own;
  const ThreadState* holder = nullptr;
  if (size + (bytes / 2) <= survived_size ||
      (!requester.compare_exchange_strong(holder, &thread_state()) && holder != &thread_state()))
    return;
  record->request = 0;
  record_running_stack(record->requested_at);
  record->size = size;
  record->request = bytes;
}

[[gnu::noinline, gnu::cold]] void end_request() {
  survived_size = std::max(survived_size.load(), process_size().own);
  if (ProcessRecord* record = own_record()) record->request = 0;
  requester = nullptr;
}

class WatchedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    c10::DataPtr data = torchs_->allocate(bytes);
    if (bytes >= kLargeRequest) [[unlikely]] {
      try {
        note_request(static_cast<std::int64_t>(bytes));
      } catch (const std::bad_alloc&) {  // NOLINT(*-empty-catch): the request is then not known
      }
    }
    return data;
  }
  c10::DeleterFnPtr raw_deleter() const override { return torchs_->raw_deleter(); }
  bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    return torchs_->is_simple_data_ptr(data);
  }
  void copy_data(void* target, const void* source, std::size_t bytes) const override {
    torchs_->copy_data(target, source, bytes);
  }

 private:
  c10::Allocator* torchs_ = c10::GetDefaultCPUAllocator();
};

}  // namespace

[[gnu::hot, gnu::noinline]] const Call* note_running_op(const Call& call, ThreadState& thread) {
  thread.recorded->op = call.op.recorded_name;
  if (++thread.recorded->ops % kOpsPerReadingOfClock == 0) [[unlikely]] {
    if (ProcessRecord* record = own_record()) note_activity(*record);
  }
  return std::exchange(thread.running_call, &call);
}

// A factory asks for its memory before the op that fills it begins, so only an op's end counts.
[[gnu::hot, gnu::noinline]] void note_finished_op(const Call* outer, ThreadState& thread) {
  thread.running_call = outer;
  if (outer == nullptr) {
    thread.recorded->op[0] = '\0';
  } else {
    thread.recorded->op = outer->op.recorded_name;
  }
  if (requester.load(std::memory_order_relaxed) == &thread) [[unlikely]]
    end_request();
}

void record_progress() {
  ProcessRecord* record = own_record();
  if (record == nullptr) return;
  note_activity(*record);
  if (requester.load(std::memory_order_relaxed) != nullptr) end_request();
  const auto [backward_calls, optimizer_steps] = run_progress();
  // A thread that only fetches batches is not the one that trains.
  if (record->backward_calls != backward_calls || record->training_thread == 0)
    record->training_thread = thread_id();
  record->backward_calls = backward_calls;
  record->optimizer_steps = optimizer_steps;
  if (const auto step = current_step()) {
    record->step = *step;
    record->has_step = true;
  }
}

void watch_large_requests() {
  if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator())
    c10::SetCPUAllocator(&immortal<WatchedAllocator>());
}

}  // namespace torchblame::detail
