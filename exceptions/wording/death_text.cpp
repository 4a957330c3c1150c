#include "exceptions/wording/death_text.h"

#include <fmt/format.h>

#include "exceptions/report/text.h"
#include "exceptions/wording/memory_text.h"
#include "exceptions/wording/tensor_text.h"

namespace torchblame::detail {
namespace {

std::string_view base_name(std::string_view path) {
  return path.substr(path.rfind('/') + 1);
}

std::string subject_of(const DeathFacts& facts) {
  if (facts.is_worker) return "a loader's worker";
  return facts.is_child ? fmt::format("process {}", facts.process) : "the process";
}

std::string running_op(const DeathFacts& facts) {
  if (facts.is_compiled) return "compiled code";
  return facts.op.starts_with("aten::") ? facts.op.substr(facts.op.find("::") + 2) : facts.op;
}

std::string progress_text(const DeathFacts& facts) {
  return moment_text({facts.in_backward, facts.backward_calls, facts.optimizer_steps});
}

std::string operand_name(const CrashedOperand& operand) {
  return operand.tensor.argument == "self" ? "input" : operand.tensor.argument;
}

std::string flaw_text(const CrashedOperand& operand) {
  switch (operand.flaw) {
    case Flaw::ShortStorage:
      return fmt::format("; its storage has {}, and it needs {}", size_text(operand.found),
                         size_text(operand.limit));
    case Flaw::HoldsAddress:
      return "; the address of the fault is in its memory";
    case Flaw::BadIndex:
      return fmt::format("; it is sparse, and has index {} where {} is the highest", operand.found,
                         operand.limit - 1);
    case Flaw::None:
      break;
  }
  return {};
}

std::string cause_label(const CrashedOperand& operand) {
  if (operand.flaw == Flaw::ShortStorage) return "this has shrunk the storage of an operand";
  return operand.flaw == Flaw::BadIndex ? "an operand has its indices from here"
                                        : "an operand has its memory from here";
}

std::string crash_label(const DeathFacts& facts) {
  const std::string op = running_op(facts);
  return op.empty() ? "it crashed here" : "it crashed here, in " + op;
}

void word_native_code(Draft& draft, const DeathFacts& facts) {
  if (facts.library.empty()) return;
  const std::string_view library = path_in_package(facts.library).value_or(facts.library);
  const std::string place = facts.function.empty()
                                ? std::string(library)
                                : fmt::format("{} of {}", facts.function, library);
  draft.notes.push_back(facts.runtime_library.empty()
                            ? fmt::format("The signal came in {}.", place)
                            : fmt::format("The signal came in {}, called from {}.",
                                          base_name(facts.runtime_library), place));
}

void word_address(Draft& draft, const DeathFacts& facts) {
  if (!facts.address) return;
  const std::string lead = fmt::format("The address of the fault, {:#x}, is", *facts.address);
  switch (facts.address_in) {
    case AddressIn::Nothing:
      draft.notes.push_back(lead + " not mapped.");
      return;
    case AddressIn::EndOfStack:
      draft.notes.push_back(lead + " at the end of the thread's stack, which has overflowed.");
      draft.help.emplace_back(
          "look for a recursion without end, or raise ulimit -s or threading.stack_size()");
      return;
    case AddressIn::File:
      draft.notes.push_back(fmt::format("{} in the mapped file {}.", lead, facts.mapped_file));
      if (facts.signal != "SIGBUS") return;
      draft.help.emplace_back(facts.mapped_file.starts_with("/dev/shm/")
                                  ? "see with df /dev/shm whether shared memory is full"
                                  : "see whether that file was cut short or rewritten while it "
                                    "was mapped, or whether its disk is full or has failed");
      return;
    case AddressIn::Unknown:
    case AddressIn::Memory:
      break;
  }
}

void word_operands(Draft& draft, const DeathFacts& facts) {
  for (const CrashedOperand& operand : facts.operands)
    draft.facts.push_back(
        fmt::format("{}{}: {}{}", operand_name(operand),
                    facts.line == DeathLine::Operand ? " of " + running_op(facts) : "",
                    tensor_text(operand.tensor), flaw_text(operand)));
  const Flaw flaw = facts.operands.empty() ? Flaw::None : facts.operands[0].flaw;
  if (flaw == Flaw::ShortStorage) {
    draft.help.emplace_back("resize the storage back and fill it before the tensor is used again");
  } else if (flaw == Flaw::BadIndex) {
    draft.help.emplace_back("make it with check_invariants=True to get an exception instead");
  } else if (flaw == Flaw::HoldsAddress && facts.address_in == AddressIn::Nothing) {
    draft.help.emplace_back("clone() the tensor before the owner of its memory is closed or freed");
  }
}

void word_crash(Draft& draft, const Diagnosis& diagnosis) {
  const DeathFacts& facts = diagnosis.evidence.death.value();
  draft.message = fmt::format("{} died of {}", subject_of(facts), facts.signal);
  if (facts.is_in_torchblame) {
    draft.message = "the crash is in torchblame's own code: " + draft.message;
    draft.help.emplace_back(
        "run the job without torchblame, and pass this report on to torchblame's maintainers");
  } else if (!facts.node.empty()) {
    draft.message += " in the backward pass, in " + facts.node;
  } else if (!facts.library.empty()) {
    // ctypes calls any function through libffi.
    const bool is_foreign_call =
        base_name(facts.library).starts_with("libffi") && !facts.runtime_library.empty();
    draft.message +=
        fmt::format(" in {}", base_name(is_foreign_call ? facts.runtime_library : facts.library));
  }
  if (facts.line == DeathLine::Operand) {
    draft.label = cause_label(facts.operands.at(0));
  } else if (facts.line == DeathLine::Crash) {
    draft.label = diagnosis.evidence.called.is_derivative && !facts.node.empty()
                      ? facts.node + " was made here"
                      : crash_label(facts);
  } else {
    draft.notes.emplace_back("No line of the program is known to have led to it.");
    if (!facts.operands.empty()) draft.label = "it crashed in " + running_op(facts);
  }
  word_operands(draft, facts);
  word_native_code(draft, facts);
  word_address(draft, facts);
  if (facts.uncaught.empty()) return;
  draft.notes.push_back("A C++ exception was in flight: " + facts.uncaught);
  if (facts.is_compiled && facts.is_parallel)
    draft.help.emplace_back(
        "run it once with OMP_NUM_THREADS=1, where the kernel raises and its own line is named");
}

void word_sent_signal(Draft& draft, const Diagnosis& diagnosis) {
  const DeathFacts& facts = diagnosis.evidence.death.value();
  draft.message = fmt::format("{} was ended by {}", subject_of(facts), facts.signal);
  if (facts.sender == Sender::OtherProcess && facts.sending_process)
    draft.message += fmt::format(" from process {}", *facts.sending_process);
  if (facts.idle_seconds) {
    draft.message += fmt::format(", after {:.0f} s with no step and no batch", *facts.idle_seconds);
    if (facts.line == DeathLine::Stall) draft.label = "it stood here";
    return;
  }
  if (!diagnosis.related.empty()) draft.message += " at " + location_text(diagnosis.related[0]);
  if (facts.backward_calls > 0) draft.message += ", " + progress_text(facts);
}

void word_kill(Draft& draft, const Diagnosis& diagnosis) {
  const DeathFacts& facts = diagnosis.evidence.death.value();
  const std::string subject = subject_of(facts);
  if (facts.is_out_of_memory) {
    draft.message = subject + " was killed, out of memory";
  } else {
    draft.message = facts.signal.empty()
                        ? subject + " ended without a word"
                        : fmt::format("{} was killed by {}", subject, facts.signal);
    if (facts.line == DeathLine::Holder) draft.message += ", and was growing when last heard of";
  }
  if (facts.line == DeathLine::Holder) {
    word_holders(draft, diagnosis.evidence.memory.value());
    draft.notes.push_back(
        fmt::format("At the latest look it had {}, not counting files.", size_text(facts.size)));
  } else if (facts.line == DeathLine::Request) {
    const std::string request = size_text(facts.request.value());
    draft.message += fmt::format(": its last op had asked for {}", request);
    draft.label = fmt::format("this asked for {} on top of {}", request, size_text(facts.size));
    draft.help.emplace_back(
        "compute it in chunks, or check whether broadcasting makes it larger than you meant");
  } else if (facts.room) {
    draft.notes.push_back(fmt::format(
        "At the latest look it had {}, and {} was still free. What has taken that is not known.",
        size_text(facts.size), size_text(*facts.room)));
  } else if (!facts.op.empty()) {
    draft.notes.push_back(
        fmt::format("It was running {}, which may be innocent.", running_op(facts)));
  }
  if (facts.kills_for_memory > 0) {
    draft.notes.push_back(fmt::format("The kernel has counted {} for lack of memory since then.",
                                      counted(facts.kills_for_memory, "kill")));
  } else if (facts.signal.empty() || facts.signal == "SIGKILL") {
    draft.notes.emplace_back(facts.signal.empty() ? "What has ended it is not known."
                                                  : "Who has sent the signal is not known.");
  }
}

}  // namespace

void word_death(Draft& draft, const Diagnosis& diagnosis) {
  const DeathFacts& facts = diagnosis.evidence.death.value();
  if (facts.sender == Sender::Unknown) {
    word_kill(draft, diagnosis);
  } else if (facts.is_sent()) {
    word_sent_signal(draft, diagnosis);
  } else {
    word_crash(draft, diagnosis);
  }
  draft.message += position_text(diagnosis.blame);
  if (facts.line != DeathLine::Holder) word_samples(draft, diagnosis, facts.unlisted_samples);
  const bool has_progress_in_message =
      facts.sender != Sender::Unknown && facts.is_sent() && !facts.idle_seconds;
  if (facts.backward_calls > 0 && !has_progress_in_message)
    draft.notes.push_back(fmt::format("It died {}.", progress_text(facts)));
}

std::string death_label(const Related& place, const DeathFacts& facts) {
  if (place.relation == Relation::Crash) return crash_label(facts);
  if (place.relation == Relation::Standing) return "the program stood here, and may be innocent";
  return fmt::format("{} of {} was made here",
                     operand_name(facts.operands.at(place.offender.value())), running_op(facts));
}

}  // namespace torchblame::detail
