#include "exceptions/rules/deaths.h"

#include <cxxabi.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <ranges>

#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

constexpr double kShortestStall = 5;
constexpr double kPausesInStall = 3;
// A later kill for memory, of any process on the machine, says little about this one.
constexpr double kSecondsOfFreshKill = 60;

Stack stack_from(const RecordedStack& recorded) {
  Stack stack;
  for (const RecordedFrame& frame : recorded.frames.items() | std::views::reverse) {
    const auto known = [](int column) { return column < 0 ? std::nullopt : std::optional(column); };
    stack.push_back({.file = std::string(frame.file.view()),
                     .line = frame.line,
                     .function = std::string(frame.function.view()),
                     .owner = frame.owner,
                     .role = frame.role,
                     .column = known(frame.column),
                     .end_column = known(frame.end_column)});
    stack.resize(stack.size() + frame.torch_frames_inside, {.file = "/torch/"});
  }
  if (recorded.has_module && !stack.empty()) stack.back().module = recorded.module.view();
  return stack;
}

std::string signal_name(int number) {
  static constexpr std::array<std::pair<int, const char*>, 7> kNames{{{SIGSEGV, "SIGSEGV"},
                                                                      {SIGBUS, "SIGBUS"},
                                                                      {SIGABRT, "SIGABRT"},
                                                                      {SIGFPE, "SIGFPE"},
                                                                      {SIGILL, "SIGILL"},
                                                                      {SIGTERM, "SIGTERM"},
                                                                      {SIGKILL, "SIGKILL"}}};
  for (const auto& [known, name] : kNames) {
    if (known == number) return name;
  }
  return number == 0 ? "" : "signal " + std::to_string(number);
}

// The arguments of a template or a function would fill the report.
std::string function_of(const std::string& symbol) {
  const std::unique_ptr<char, decltype(&std::free)> plain(
      symbol.starts_with("_Z") ? abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr)
                               : nullptr,
      &std::free);
  const std::string_view text = plain ? plain.get() : std::string_view(symbol);
  const std::string_view name = text.substr(0, text.find_first_of("<("));
  return name.ends_with("::") ? "" : std::string(name.substr(name.rfind(' ') + 1));
}

void add_native_frames(DeathFacts& facts, const RecordedSignal& signal) {
  for (const NativeFrame& frame : signal.native_frames.items()) {
    const std::string_view path = frame.library.view();
    if (!is_runtime_library(path)) {
      facts.library = path;
      facts.function = function_of(std::string(frame.symbol.view()));
      return;
    }
    if (facts.runtime_library.empty()) facts.runtime_library = path;
  }
}

void add_thread(Diagnosis& diagnosis, const ProcessRecord& record, std::int32_t id) {
  const auto thread = std::ranges::find(record.threads, id, &RecordedThread::id);
  if (id == 0 || thread == record.threads.end()) return;
  diagnosis.evidence.death.value().op.assign(thread->op.data(),
                                             strnlen(thread->op.data(), thread->op.size()));
  if (!thread->is_fetching) return;
  diagnosis.evidence.sample_basis = SampleBasis::Loading;
  if (record.signal.has_sample) {
    diagnosis.samples = {std::to_string(record.signal.sample)};
    return;
  }
  for (const std::int64_t index : thread->samples.items())
    diagnosis.samples.push_back(std::to_string(index));
  diagnosis.evidence.death->unlisted_samples = thread->sample_count - std::ssize(diagnosis.samples);
}

void blame_running(Diagnosis& diagnosis, const RecordedSignal& signal) {
  const Stack running = stack_from(signal.running);
  const Stack forward = stack_from(signal.forward);
  if (forward.empty()) {
    diagnosis.blame_stack(running);
    diagnosis.phase = signal.in_backward ? Phase::Backward : phase_of(running);
    return;
  }
  diagnosis.blame_backward(running, forward);
  const Frames all = running;
  diagnosis.relate(Relation::BackwardCall,
                   place_of(all.first(all.size() - inside_backward(all).size())));
}

void add_operands(Diagnosis& diagnosis, const RecordedSignal& signal) {
  DeathFacts& facts = diagnosis.evidence.death.value();
  for (const RecordedOperand& operand : signal.operands.items()) {
    const std::span shape = operand.shape.items();
    facts.operands.push_back({{.argument = std::string(operand.argument.view()),
                               .dtype = std::string(operand.dtype.view()),
                               .device = std::string(operand.device.view()),
                               .shape = {shape.begin(), shape.end()}},
                              operand.flaw,
                              operand.found,
                              operand.limit});
  }
  if (facts.operands.empty()) return;
  const Flaw flaw = facts.operands[0].flaw;
  Stack cause = stack_from(signal.flawed_at);
  // The maker of a tensor is innocent of what has been done to its storage since.
  if (!has_blamable_frame(cause) && flaw != Flaw::None && flaw != Flaw::ShortStorage)
    cause = stack_from(signal.operands.items()[0].maker);
  const Place crash = diagnosis.blame;
  if (has_blamable_frame(cause) && !is_same_place(place_of(cause), crash)) {
    diagnosis.related.clear();
    diagnosis.blame_stack(cause);
    diagnosis.relate(Relation::Crash, crash);
    facts.line = DeathLine::Operand;
  }
  for (std::size_t i = 0; i < facts.operands.size(); ++i) {
    const Place maker = place_of(stack_from(signal.operands.items()[i].maker));
    const std::size_t before = diagnosis.related.size();
    if (!is_same_place(maker, crash) && !is_same_place(maker, diagnosis.blame))
      diagnosis.relate(Relation::CrashedOperand, maker);
    if (diagnosis.related.size() > before) diagnosis.related.back().offender = i;
  }
}

void explain_signal(Diagnosis& diagnosis, const ProcessRecord& record) {
  const RecordedSignal& signal = record.signal;
  DeathFacts& facts = diagnosis.evidence.death.value();
  facts.sender = signal.sender;
  if (signal.sending_process != 0) facts.sending_process = signal.sending_process;
  if (signal.has_address) facts.address = signal.address;
  facts.address_in = signal.address_in;
  facts.mapped_file = signal.mapped_file.view();
  facts.uncaught = signal.uncaught.view();
  facts.is_compiled = signal.is_compiled;
  facts.is_parallel = signal.is_parallel;
  facts.in_backward = signal.in_backward;
  facts.node = signal.node.view();
  if (signal.has_step) diagnosis.blame.step = signal.step;
  add_native_frames(facts, signal);
  add_thread(diagnosis, record, signal.thread);
  // Our kernel throws an op's exception on, and is then the innermost frame if nothing catches it.
  facts.is_in_torchblame = signal.is_in_torchblame && (facts.uncaught.empty() || facts.op.empty());

  const double idle = signal.time - record.active_at;
  if (facts.is_sent() && record.training_thread != 0 &&
      idle >= std::max(kShortestStall, kPausesInStall * record.longest_pause))
    facts.idle_seconds = idle;
  if (!signal.is_of_crash && !facts.idle_seconds)
    return diagnosis.relate(Relation::Standing, place_of(stack_from(signal.running)));
  blame_running(diagnosis, signal);
  if (diagnosis.blame.file) facts.line = signal.is_of_crash ? DeathLine::Crash : DeathLine::Stall;
  if (signal.is_of_crash) add_operands(diagnosis, signal);
}

void explain_kill(Diagnosis& diagnosis, const ProcessRecord& record, const Aftermath& aftermath) {
  constexpr std::int64_t kGiantShare = 4;
  DeathFacts& facts = diagnosis.evidence.death.value();
  add_thread(diagnosis, record, record.training_thread);
  if (aftermath.signal != 0 && aftermath.signal != SIGKILL) return;
  facts.size = record.size;
  facts.kills_for_memory = aftermath.kills_for_memory;
  const auto& search = aftermath.search;
  const bool was_growing =
      search && search->evidence.memory && record.active_at <= record.grows_until;
  const std::int64_t room = record.most_size - record.size;
  const Stack requester = stack_from(record.requested_at);
  if (record.request > record.size / kGiantShare) facts.request = record.request;
  const bool is_piling_up =
      was_growing && (search->evidence.memory->cause == MemoryCause::Container ||
                      search->evidence.memory->cause == MemoryCause::Chain);
  if (facts.request && (!is_piling_up || record.request > record.size)) {
    diagnosis.blame_stack(requester);
    facts.line = DeathLine::Request;
  } else if (was_growing && facts.kills_for_memory > 0 && room > record.size / kGiantShare) {
    facts.room = room;
  } else if (was_growing) {
    diagnosis.evidence.memory = search->evidence.memory;
    diagnosis.evidence.called = search->evidence.called;
    const Blame position = std::exchange(diagnosis.blame, search->blame);
    diagnosis.blame.step = position.step;
    diagnosis.blame.rank = position.rank;
    diagnosis.related = search->related;
    facts.line = DeathLine::Holder;
  }
  facts.is_out_of_memory =
      facts.kills_for_memory > 0 &&
      (facts.line != DeathLine::None || aftermath.seconds_since < kSecondsOfFreshKill);
}

}  // namespace

Diagnosis explain_death(const ProcessRecord& record, const Aftermath& aftermath) {
  Diagnosis diagnosis{.kind = ReportKind::Death};
  const bool has_spoken = record.signal.number != 0;
  diagnosis.evidence.death =
      DeathFacts{.signal = signal_name(has_spoken ? record.signal.number : aftermath.signal),
                 .process = record.process,
                 .is_worker = record.is_worker,
                 .is_child = !record.is_first_process,
                 .backward_calls = record.backward_calls,
                 .optimizer_steps = record.optimizer_steps};
  if (record.has_rank) diagnosis.blame.rank = record.rank;
  if (record.has_step && !has_spoken) diagnosis.blame.step = record.step;
  diagnosis.losses.assign(record.losses.items().begin(), record.losses.items().end());
  if (const RecordedSpike& spike = record.spike; spike.backward_call != 0) {
    diagnosis.evidence.spike = {
        spike.backward_call, spike.loss, spike.usual, {}, spike.unlisted_samples};
    for (const NameText& sample : spike.samples.items())
      diagnosis.evidence.spike->samples.emplace_back(sample.view());
  }
  if (has_spoken) {
    explain_signal(diagnosis, record);
  } else {
    explain_kill(diagnosis, record, aftermath);
  }
  if (const DeathFacts& facts = diagnosis.evidence.death.value();
      !facts.is_compiled && contains(facts.op, "::") && facts.line != DeathLine::None &&
      facts.line != DeathLine::Holder)
    diagnosis.blame.op = facts.op;
  return diagnosis;
}

}  // namespace torchblame::detail
