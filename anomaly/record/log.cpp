#include "anomaly/record/log.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "anomaly/base/blocks.h"
#include "anomaly/record/archive.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/record/tensor_writer.h"
#include "anomaly/record/thread_log.h"

namespace torchblame::detail {
namespace {

using OwnLog = ThreadLocked<ThreadLog>;

bool reads_graph(const Call& call) {
  return std::ranges::any_of(call.operands,
                             [](const Operand& each) { return each.tensor->requires_grad(); });
}

// An op that has a node or cuts a graph gets its whole stack, and so does one in a full record. Any
// other gets only the frames as far as the line that has called torch, which is a shorter walk.
const Trace& stack_to_log(const Call& call, bool has_grad_mode, bool is_view, bool needs_whole,
                          Trace::OfCall& caller) {
  if (call.stack) return call.stack;
  if (needs_whole) return stack_of_op(has_grad_mode && reads_graph(call));
  if ((has_grad_mode || !is_view) && reads_graph(call)) return stack_of_op(has_grad_mode);
  caller = Trace::capture_call();
  if (caller.needs_capture) [[unlikely]]
    thread_state().set_unfinished_trace(true);
  return caller.trace;
}

[[gnu::noinline]] Act act_of_write(const Call& call, const Operand& target) {
  if (call.op.changes_only_view) return Act::Adopts;
  const at::Tensor& tensor = *target.tensor;
  const c10::StorageImpl* storage = ordinary_storage_of(*tensor.unsafeGetTensorImpl());
  if (storage == nullptr || call.op.takes_indices() || tensor.nbytes() != storage->nbytes())
    return Act::WritesPart;
  if (target.access == Access::Update) return Act::Updates;
  // A factory fills a tensor that the program has not been given yet.
  const bool is_new = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() == nullptr &&
                      tensor.storage().use_count() == 1;
  return is_new ? Act::Makes : Act::Fills;
}

// The other results of a norm, a class loss or attention are statistics that only backward reads.
std::span<const Operand> results_of_use(const Call& call) {
  const OpInfo& op = call.op;
  if (call.results.size() <= 1 || !(op.is(Family::LayerNorm) || op.is(Family::ChannelNorm) ||
                                    op.is(Family::ClassLoss) || op.has(kTakesMasks)))
    return call.results;
  const auto* made = std::ranges::find(call.results, Access::Read, &Operand::access);
  return {made == call.results.end() ? call.results.begin() : made, 1};
}

// A number has no address, and so is known again only by its value.
[[gnu::noinline]] void write_special(std::byte*& at, const Call& call, OpRecord& record) {
  const bool is_item = call.op.is(Special::Item);
  if (is_item || call.op.is(Special::Lift)) {
    const double value = is_item ? call.item : first_value_of(*call.operands[0].tensor);
    new (at) ArgumentRecord{std::bit_cast<std::int64_t>(value), ArgumentRecord::kValue,
                            ArgumentRecord::Kind::Double};
    at += sizeof(ArgumentRecord);
    ++record.argument_count;
  }
  const NodeTrace* node =
      is_item || call.op.is(Special::Detach) ? node_behind(*call.operands[0].tensor) : nullptr;
  if (node != nullptr && node->is_freed()) record.flags |= OpRecord::kReadsFreedGraph;
}

// The node that this thread is running, if it is in a backward pass.
struct CurrentNode {
  const Trace& stack() const { return metadata != nullptr ? metadata->lineage.trace : no_stack; }

  NodePtr node = torch::autograd::get_current_node();
  const NodeTrace* metadata = node ? NodeTrace::of(*node) : nullptr;
  const std::string* name = node ? fixed_name_of(*node) : nullptr;
  std::uint64_t sequence = node ? node->sequence_nr() : 0;
  static inline const Trace no_stack;
};

// The ops of a pass share a context, unless they belong to a node that has a name of its own.
bool is_current(const Context& context, const ThreadState& thread, std::optional<std::int64_t> step,
                const CurrentNode& current) {
  const NodeTrace* metadata = current.metadata;
  const Progress progress = run_progress();
  const bool has_name =
      current.name != nullptr ||
      (context.node_name.empty() == !current.node && context.node_sequence == current.sequence &&
       context.node.trace == current.stack() && !context.is_scripted());
  const bool in_backward = current.node || thread.backward_depth > 0 ||
                           (context.in_backward && is_in_engine_callback(thread));
  return has_name && context.in_backward == in_backward &&
         context.node.parent.get() ==
             (metadata != nullptr ? metadata->lineage.parent.get() : nullptr) &&
         context.step == (step || metadata == nullptr ? step : metadata->step) &&
         context.batch == thread.batch && context.second_run == thread.second_run_end &&
         context.backward_calls == progress.backward_calls &&
         context.optimizer_steps == progress.optimizer_steps;
}

[[gnu::noinline]] void add_context(std::size_t bytes) {
  Context context = current_context({});  // A node's name may take the GIL, so no lock is held yet.
  OwnLog()->chunk_with_room(bytes + sizeof(context)).add_context(std::move(context));
}

template <bool kInFull>
std::size_t room_for(const Call& call, std::span<const Operand> results, const Logging& logging) {
  std::size_t bytes = sizeof(OpRecord) + sizeof(ArgumentRecord) + kWriterSlack;
  for (const Operand& operand : call.operands) {
    bytes += longest_record_of<kInFull>(*operand.tensor);
    if (kInFull && logging.is_deferred && keeps_bytes_of(call, operand)) bytes += kMaxConstantBytes;
  }
  for (const Operand& result : results) bytes += longest_record_of<kInFull>(*result.tensor);
  return kInFull ? bytes + sizeof(OpDetail) : bytes;
}

template <bool kInFull>
[[gnu::always_inline]] inline const OpRecord& append(Call& call, const Logging& logging,
                                                     std::span<const ArgumentRecord> arguments,
                                                     const ThreadState* thread) {
  const bool has_grad_mode = c10::GradMode::is_enabled();
  const bool is_view = logging.act != Act::Makes && !call.op.is(Special::Detach);
  Trace::OfCall caller;
  const Trace& stack = stack_to_log(call, has_grad_mode, is_view, kInFull, caller);
  const std::optional<std::int64_t> step = current_step();
  const std::span<const Operand> results = kInFull ? call.results : results_of_use(call);
  const std::size_t bytes = room_for<kInFull>(call, results, logging) + arguments.size_bytes();
  unsigned flags = (logging.is_forward ? OpRecord::kIsForward : 0) |
                   (has_grad_mode ? OpRecord::kHasGradMode : 0);
  std::optional<CurrentNode> current;
  OwnLog::Own own;
  if constexpr (kInFull) {
    flags |= OpRecord::kIsFull | (thread->was_grad_on_at_node ? OpRecord::kHadGradModeAtNode : 0) |
             (is_ignoring() ? OpRecord::kIsExcused : 0) |
             (thread->is_updating ? OpRecord::kIsUpdating : 0);
    if (logging.is_deferred) {
      const LogChunk& newest = own.peek().newest();
      current.emplace();
      if (newest.room() < bytes || newest.context() == nullptr ||
          !is_current(*newest.context(), *thread, step, *current))
        add_context(bytes);
    }
  }

  const OwnLog log(own);
  LogChunk& chunk = log->chunk_with_room(bytes);
  std::byte* const start = chunk.next();
  auto& record =
      *new (start) OpRecord{.tick = next_tick(),
                            .op = &call.op,
                            .stack = log->keep(stack),
                            .step = step.value_or(OpRecord::kNoStep),
                            .call_key = caller.key,
                            .argument_count = static_cast<std::uint16_t>(arguments.size()),
                            .flags = static_cast<std::uint8_t>(flags),
                            .rounding = logging.rounding};
  std::byte* at = start + sizeof(record);
  if constexpr (kInFull) {
    new (at) OpDetail{
        current ? chunk.context() : nullptr,
        current ? RunningNode{log->keep(current->stack()), current->sequence, current->name}
                : RunningNode(),
        has_grad_mode ? at::sequence_number::peek() - 1 : 0, call.stream(), logging.is_deferred};
    at = reinterpret_cast<std::byte*>(
        std::uninitialized_copy(arguments.begin(), arguments.end(),
                                reinterpret_cast<ArgumentRecord*>(at + sizeof(OpDetail))));
  }
  if (call.op.special != Special::None) write_special(at, call, record);
  const Keeping usual = logging.is_surveyed ? Keeping::Scalar : Keeping::Nothing;
  const bool is_deferred = kInFull && logging.is_deferred;
  for (const Operand& operand : call.operands) {
    if (!kInFull && (operand.access == Access::Overwrite ||
                     operand.tensor->unsafeGetTensorImpl()->is_wrapped_number()))
      continue;
    write_tensor<kInFull>(at, operand, Act::Makes,
                          is_deferred && keeps_bytes_of(call, operand) ? Keeping::Bytes : usual);
  }
  record.results_at = at - start;
  for (const Operand& result : results) {
    const Act act = result.access == Access::Read || !logging.is_forward
                        ? logging.act
                        : act_of_write(call, result);
    TensorRecord& tensor = write_tensor<kInFull>(at, result, act, usual);
    if (logging.has_more_views) tensor.view.tensor = 0;
  }
  record.ends_at = at - start;
  chunk.commit(record, logging.is_deferred);
  // The op that made a tensor with a node has pinned its storage, and no such tensor is archived.
  const bool is_pinned =
      !is_deferred && has_grad_mode && record.results_at > record.operands_at() &&
      record.operands().front().has(TensorRecord::kHasNode) && !call.op.is(Special::Detach);
  for (const TensorRecord& tensor : is_deferred ? record.tensors() : record.results()) {
    if (tensor.storage == nullptr || (kInFull && tensor.has(TensorRecord::kIsNumber))) continue;
    if (is_pinned && tensor.storage == record.operands().front().storage) continue;
    // A copy may read so little of its operand that a later reader must have a pin of its own.
    if (!is_deferred || call.op.only_copies() || log->is_new_to_chunk(tensor.storage) ||
        record.is_result(tensor))
      log->pin(record, tensor);
  }
  log->count_op();
  return record;
}

// The records of the chunks that `is_wanted`, with what has kept their addresses apart.
template <class IsWanted>
void gather(std::span<ThreadLog* const> logs, IsWanted is_wanted, std::vector<const OpRecord*>& ops,
            std::vector<Pinning>& pinnings) {
  for (const ThreadLog* log : logs) {
    for (const auto& chunk : log->chunks() | std::views::filter(is_wanted)) {
      for (const OpRecord& op : chunk->records()) {
        ops.push_back(&op);
        for (const TensorRecord& tensor : op.tensors()) {
          if (tensor.pinned_for > 0)
            pinnings.push_back({tensor.storage, op.tick, op.pinned_until(tensor)});
        }
      }
    }
  }
  std::ranges::sort(ops, {}, &OpRecord::tick);
}

}  // namespace

[[gnu::hot, gnu::noinline, gnu::flatten]] const OpRecord& log_op(Call& call,
                                                                 const Logging& logging) {
  return append<false>(call, logging, {}, nullptr);
}

[[gnu::hot, gnu::noinline, gnu::flatten]] const OpRecord& log_op_in_full(
    Call& call, const Logging& logging, std::span<const ArgumentRecord> arguments,
    const ThreadState& thread) {
  return append<true>(call, logging, arguments, &thread);
}

void log_source(const OpInfo& op, const at::Tensor& tensor, Act act) {
  Call call(op);
  call.add_result(tensor);
  log_op(call, {act});
}

const Trace& whole_stack_of(Call& call) {
  if (!call.stack) call.stack = stack_of_op(c10::GradMode::is_enabled() && reads_graph(call));
  return call.stack;
}

bool keeps_bytes_of(const Call& call, const Operand& operand) {
  const at::Tensor& tensor = *operand.tensor;
  if (sizes_and_strides_of(*tensor.unsafeGetTensorImpl()).size() != 0 &&
      !call.op.is(Special::Lift) &&
      (!call.touches_device() || call.results.empty() || call.results[0].tensor->is_cpu()))
    return false;
  const c10::StorageImpl* storage =
      operand.access == Access::Read ? plain_storage_of(tensor) : nullptr;
  return storage != nullptr && data_of(*storage) != nullptr &&
         storage->nbytes() <= kMaxConstantBytes;
}

[[gnu::noinline]] void sweep_after_op(ThreadState& thread) {
  const std::size_t due = OwnLog()->count_bytes(std::exchange(thread.unswept_bytes, 0));
  release_dead_storages(due);
}

[[gnu::noinline]] void sweep_pins(std::size_t newest) {
  OwnLog()->sweep(newest);
}

std::uint64_t forgotten_until() {
  std::uint64_t latest = 0;
  OwnLog::with_all([&](std::span<ThreadLog* const> logs) {
    for (const ThreadLog* log : logs) latest = std::max(latest, log->forgotten_until());
  });
  return latest;
}

StorageIdentities read_forward_ops(std::uint64_t after, LogReader read) {
  StorageIdentities storages;
  OwnLog::with_all([&](std::span<ThreadLog* const> logs) {
    std::vector<const OpRecord*> ops;
    std::vector<Pinning> pinnings;
    gather(logs, [&](const auto& chunk) { return chunk->last_tick() > after; }, ops, pinnings);
    std::vector<const OpRecord*> archived;
    each_archived([&](const OpRecord& op, std::uint64_t pinned_until) {
      if (op.tick <= after) return;
      pinnings.push_back({op.results().front().storage, op.tick, pinned_until});
      if (!std::ranges::binary_search(ops, op.tick, {}, &OpRecord::tick)) archived.push_back(&op);
    });
    const auto identity = [](const OpRecord* op) {
      const TensorRecord& result = op->results().front();
      return std::tuple(op->tick, result.storage, result.view.tensor);
    };
    std::ranges::sort(archived, {}, identity);
    std::ranges::unique_copy(archived, std::back_inserter(ops), {}, identity);
    std::ranges::sort(ops, {}, &OpRecord::tick);
    storages = {std::move(pinnings), &kStorageTraits};
    for (const OpRecord* op : ops) {
      if (op->tick > after && op->has(OpRecord::kIsForward)) read(*op, storages);
    }
  });
  return storages;
}

void take_deferred_ops(std::uint64_t until, LogReader read) {
  OwnLog::with_all([&](std::span<ThreadLog* const> logs) {
    std::vector<const OpRecord*> ops;
    std::vector<Pinning> pinnings;
    gather(logs, [](const auto& chunk) { return chunk->is_held(); }, ops, pinnings);
    StorageIdentities storages(std::move(pinnings), &kStorageTraits);
    for (const OpRecord* op : ops) {
      if (op->tick > until || !is_held(*op)) continue;
      op->detail().awaits_journal = false;
      read(*op, storages);
    }
  });
}

void each_living_deferred(c10::function_ref<void(const OpRecord&, const TensorRecord&)> visit) {
  OwnLog::with_all([&](std::span<ThreadLog* const> logs) {
    for (ThreadLog* log : logs) {
      log->sweep(SIZE_MAX);
      log->forget_chunk_storages();  // The next visit must find what is read from now on.
      for (const Pin& pin : log->pins() | std::views::reverse) {
        if (is_held(*pin.op)) visit(*pin.op, *pin.tensor);
      }
    }
  });
}

void each_living_result(c10::function_ref<void(const Pin&)> visit) {
  const OwnLog log;
  for (const Pin& pin : log->pins()) {
    if (!pin.has_died() && pin.op->is_result(*pin.tensor) && pin.tensor->act == Act::Makes)
      visit(pin);
  }
}

bool release_deferred_ops(std::uint64_t until) {
  bool has_later = false;
  OwnLog::with_all([&](std::span<ThreadLog* const> logs) {
    stop_holding(until);
    for (ThreadLog* log : logs) {
      log->forget_chunk_storages();
      has_later |= std::ranges::any_of(log->chunks(), &LogChunk::is_held);
    }
  });
  return has_later;
}

}  // namespace torchblame::detail
