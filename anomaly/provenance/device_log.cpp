#include "anomaly/provenance/device_log.h"

#include <atomic>
#include <unordered_set>
#include <utility>

#include "anomaly/autograd/node_trace.h"
#include "anomaly/provenance/call_probe.h"
#include "exceptions/shared_state.h"

namespace torchblame::detail {
namespace {

// A program that never reaches a backward pass waits once in this many scans.
constexpr std::size_t kMaxScans = 32768;

using Ticket = std::size_t;

struct LoggedInput {
  Input input;
  std::optional<Ticket> ticket;
  std::size_t operand;  // Among the entry's facts.
  std::optional<Context> maker;
};

class LoggedOp final : public Probe {
 public:
  Event event{};
  Ticket ticket = 0;
  std::vector<LoggedInput> inputs;
  Context where;
  OpFacts described;
  std::shared_ptr<const WeakView> parameter;

  void judge(std::span<const DeviceScan> scans) {
    described.result.census = scans[ticket].census;
    event.output.kinds = scans[ticket].census.kinds();
    std::vector<Input> resolved;
    for (LoggedInput& logged : inputs) {
      if (logged.ticket) {
        const Census& census = scans[*logged.ticket].census;
        logged.input.kinds = census.kinds();
        if (logged.operand < described.operands.size()) {
          described.operands[logged.operand].census = census;
        }
        if (event.output.kinds == 0) remember_unread(logged.input);
      }
      resolved.push_back(logged.input);
    }
    event.inputs = resolved;
    attribute(event, *this);
  }

  Context context() override { return where; }
  std::optional<std::vector<Kinds>> witness(NonFinite /*kind*/) override { return std::nullopt; }
  OpFacts facts(bool /*thorough*/) override { return described; }

  TensorFacts input_facts(std::size_t input, bool /*thorough*/) override {
    const std::size_t operand = inputs[input].operand;
    return operand < described.operands.size() ? described.operands[operand] : described.result;
  }

  OriginPtr maker_of(std::size_t input, NonFinite kind) override {
    const std::optional<Context>& maker = inputs[input].maker;
    return maker ? born_in_function(*maker, kind, input_facts(input, true)) : nullptr;
  }

  std::shared_ptr<const WeakView> written_parameter() override { return parameter; }

 private:
  // The tensor will not be scanned again, so what it holds must be marked now.
  static void remember_unread(const Input& input) {
    const Origins marked = marks_in(input.region);
    for (const NonFinite kind : kEachKind) {
      if ((input.kinds.value_or(0) & kind) == 0 || marked[kind]) continue;
      add_mark(input.region, kind, make_origin(kind, HowBorn::Outside, nullptr, {}));
    }
  }
};

std::atomic<bool> any_logged{false};

class DeviceLog {
 public:
  void add(const Call& call, const Operand& result, const Memory& memory, LoggedOp entry) {
    if (tickets_ >= kMaxScans) settle({});
    const auto ticket = enqueue(memory, false);
    if (!ticket) return;
    entry.ticket = *ticket;
    entry.event.output.region = hold(memory.region);
    std::size_t index = 0;
    for (const Operand* operand : call.feeding(&result)) {
      const auto read = memory_of(*operand->tensor);
      if (read && read->is_floating() && !read->impl->is_wrapped_number()) {
        LoggedInput& input = entry.inputs.emplace_back(
            LoggedInput{{hold(read->region), std::nullopt}, std::nullopt, index, std::nullopt});
        if (operand->access == Access::Read && !is_sampled(call.op, *read, memory)) {
          read_if_needed(input, *operand->tensor, *read);
        }
      }
      ++index;
    }
    if (covers_storage(memory)) known_.insert(memory.region.storage);
    if (entries_.empty()) pin_marks(1);
    entries_.push_back(std::move(entry));
    any_logged = true;
  }

  std::vector<std::optional<DeviceScan>> settle(std::span<const Memory> extra) {
    std::vector<std::optional<Ticket>> wanted;
    for (const Memory& memory : extra) wanted.push_back(enqueue(memory, memory.impl->numel() == 1));
    std::vector<std::optional<DeviceScan>> answers(extra.size());
    const std::vector<DeviceScan> scans =
        tickets_ == 0 ? std::vector<DeviceScan>() : accelerator().collect_scans();
    if (scans.size() == std::exchange(tickets_, 0)) {
      for (LoggedOp& entry : entries_) entry.judge(scans);
      for (std::size_t i = 0; i < extra.size(); ++i) {
        if (const auto ticket = wanted[i]) answers[i] = scans[*ticket];
      }
    }
    if (!entries_.empty()) pin_marks(-1);
    entries_.clear();
    any_logged = false;
    held_.clear();
    // A replayed graph or a Triton kernel writes without any op, so nothing stays known for long.
    known_.clear();
    return answers;
  }

 private:
  std::optional<Ticket> enqueue(const Memory& memory, bool reads_value) {
    if (!accelerator().enqueue_scan(memory, reads_value)) return std::nullopt;
    return tickets_++;
  }

  Region hold(const Region& region) {
    held_.push_back(region.weak_storage());
    return region;
  }

  // The marks of a whole storage that was scanned before say what it holds. A part of one may be
  // clean although its storage is marked, and a collective fills its target unseen.
  void read_if_needed(LoggedInput& logged, const at::Tensor& tensor, const Memory& memory) {
    const bool is_whole = covers_storage(memory);
    if (memory.on_cpu()) {
      logged.input.kinds = scan_memory(memory).kinds;
    } else if (!is_whole || !known_.contains(memory.region.storage) ||
               expected_from_collective(memory.region).kinds() != 0) {
      logged.ticket = enqueue(memory, false);
      logged.maker = custom_function_of(tensor);
      if (is_whole) known_.insert(memory.region.storage);
    }
  }

  std::vector<LoggedOp> entries_;
  std::vector<WeakStorage> held_;          // These keep the regions of the entries valid.
  std::unordered_set<const void*> known_;  // Each of these is among `held_`.
  Ticket tickets_ = 0;
};

}  // namespace

void log_device_result(const Call& call, const Operand& result, const Memory& memory) {
  if (!memory.impl->is_cuda() || accelerator().is_capturing(memory.impl->device())) return;
  LoggedOp entry;
  entry.event = event_of(call, result);
  entry.where = current_context();
  entry.described = facts_of(call, &result, 0);
  if (entry.event.output.in_place) entry.parameter = parameter_behind(*result.tensor);
  Locked<DeviceLog>()->add(call, result, memory, std::move(entry));
}

std::vector<std::optional<DeviceScan>> settle_device_log(std::span<const Memory> extra) {
  // A wait would spoil a graph that is being captured.
  if (extra.empty() && (!any_logged || accelerator().is_capturing_anywhere())) return {};
  return Locked<DeviceLog>()->settle(extra);
}

}  // namespace torchblame::detail
