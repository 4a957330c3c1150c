#include "exceptions/wording/hang_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxRunsOfRanks = 4;

// Examples are "rank 3", "ranks 0 and 1", and "998 ranks (0-16, 18-40, 42-999)".
std::string ranks_text(std::span<const std::int64_t> ranks) {
  if (ranks.size() == 1) return fmt::format("rank {}", ranks[0]);
  if (ranks.size() == 2) return fmt::format("ranks {} and {}", ranks[0], ranks[1]);
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(ranks[first])
                                 : fmt::format("{}-{}", ranks[first], ranks[last]));
    if (runs.size() <= kMaxRunsOfRanks) continue;
    runs.back() = "...";
    break;
  }
  return ranks.size() <= kMaxRunsOfRanks || runs.size() == 1
             ? fmt::format("ranks {}", fmt::join(runs, ", "))
             : fmt::format("{} ranks ({})", ranks.size(), fmt::join(runs, ", "));
}

// Gives the party with its verb, as in "rank 0 waits" and "ranks 0 and 1 wait".
std::string clause(const Party& party, std::string_view of_one, std::string_view of_many) {
  return fmt::format("{} {}", ranks_text(party.ranks), party.ranks.size() == 1 ? of_one : of_many);
}

bool is_between_two(const CallFacts& call) {
  return call.op == "send" || call.op == "recv";
}

std::string call_text(const CallFacts& call) {
  if (!is_between_two(call) || !call.peer) return call.op;
  return fmt::format("{} {} rank {}", call.op, call.op == "send" ? "to" : "from", *call.peer);
}

std::string operand_text(const CallFacts& call, Difference difference) {
  if (difference == Difference::Root)
    return fmt::format("rank {} as the root", call.peer.value_or(0));
  return call.shape ? call.dtype + list_text(*call.shape)
                    : fmt::format("{} of {}", counted(call.bytes, "byte"), call.dtype);
}

std::string numbered_call_text(const HangFacts& facts) {
  const auto& call = facts.sides.at(0).call;
  const char* noun = call && is_between_two(*call) ? "message" : "collective";
  return facts.group.empty()
             ? fmt::format("{} {}", noun, facts.number)
             : fmt::format("{} {} of the group of {}", noun, facts.number, ranks_text(facts.group));
}

std::string joined(std::vector<std::string> clauses) {
  if (clauses.size() > 1) clauses.back().insert(0, "and ");
  return fmt::format("{}", fmt::join(clauses, ", "));
}

std::string mismatch_text(const HangFacts& facts) {
  std::vector<std::string> clauses;
  for (const Party& side : facts.sides) {
    const CallFacts& call = side.call.value();
    std::string deed = "called " + call.op;
    if (facts.difference != Difference::Op) deed += " with " + operand_text(call, facts.difference);
    clauses.push_back(clause(side, deed, deed));
  }
  return fmt::format("the ranks disagree about {}: {}", numbered_call_text(facts), joined(clauses));
}

std::string wait_text(const Party& waiting) {
  const std::string op = waiting.call.value().op;
  return waiting.doing == Doing::Waiting ? clause(waiting, "waits in ", "wait in ") + op
                                         : clause(waiting, "has called ", "have called ") + op;
}

std::string deadlock_text(const HangFacts& facts) {
  constexpr std::size_t kMaxNamed = 3;
  const std::size_t count = facts.sides.size();
  std::vector<std::string> clauses;
  for (std::size_t i = 0; i < std::min(count, kMaxNamed); ++i)
    clauses.push_back(fmt::format("{} for {}", wait_text(facts.sides[i]),
                                  ranks_text(facts.sides[(i + 1) % count].ranks)));
  if (count > kMaxNamed) clauses.push_back(fmt::format("so on around {} ranks", count));
  return "the ranks wait for each other: " + joined(clauses);
}

std::string absence_text(const HangFacts& facts) {
  const Party& waiting = facts.sides.at(0);
  const Party& absent = facts.sides.at(1);
  const std::string call =
      fmt::format("{} ({})", waiting.call.value().op, numbered_call_text(facts));
  if (facts.standstill == Standstill::Departure)
    return fmt::format("{} ended, and {} called {} in vain", clause(absent, "has", "have"),
                       clause(waiting, "has", "have"), call);
  return fmt::format("{} waited {:.0f} s in {} for {}", clause(waiting, "has", "have"),
                     facts.seconds, call, ranks_text(absent.ranks));
}

std::string headline_of(const HangFacts& facts) {
  switch (facts.standstill) {
    case Standstill::Mismatch:
      return mismatch_text(facts);
    case Standstill::Deadlock:
      return deadlock_text(facts);
    case Standstill::Departure:
    case Standstill::Absence:
      return absence_text(facts);
    case Standstill::Agreement:
      return fmt::format("all ranks have issued the same calls, and have waited {:.0f} s",
                         facts.seconds);
    case Standstill::Loader:
      break;
  }
  return fmt::format("the loader has waited {:.0f} s for a worker", facts.seconds);
}

std::string times_text(const Times& times) {
  const std::string count = times.count == 1   ? "once"
                            : times.count == 2 ? "twice"
                                               : counted(times.count, "time");
  return times.is_exact ? count : "at least " + count;
}

std::string loop_text(const Fork& fork) {
  const auto& [more, fewer] = std::tie(fork.more, fork.fewer);
  if (!more.is_exact || !fewer.is_exact)
    return fmt::format("rank {} was seen to run more rounds of this loop than rank {}", more.rank,
                       fewer.rank);
  return fmt::format("rank {} has begun {} of this loop in all, and rank {} {}{}", more.rank,
                     counted(more.count, "round"), fewer.rank,
                     fork.has_left ? "has left it after " : "", fewer.count);
}

std::string fork_text(const Fork& fork) {
  const auto& [more, fewer] = std::tie(fork.more, fork.fewer);
  if (more.count == fewer.count) {
    if (fork.kind == ForkKind::Loop) return "the ranks may have run this loop to different lengths";
    if (fork.kind == ForkKind::Handler) return "an exception may have come here on some ranks only";
    return fork.runs_op ? "the ranks may have decided this differently"
                        : "this runs no op of torch's, so how each rank has decided was not seen";
  }
  if (fork.kind == ForkKind::Loop) return loop_text(fork);
  const std::string others = fewer.count > 0  ? times_text(fewer)
                             : fewer.is_exact ? "never"
                                              : "was never seen to";
  return fmt::format(
      "rank {} has {} {}, and rank {} {}", more.rank,
      fork.kind == ForkKind::Branch ? "taken this branch" : "come here by an exception",
      times_text(more), fewer.rank, others);
}

std::string whereabouts_text(const Party& party) {
  switch (party.doing) {
    case Doing::Waiting:
      return clause(party, "waits here, in ", "wait here, in ") + call_text(party.call.value());
    case Doing::HasCalled:
      return clause(party, "has called ", "have called ") + call_text(party.call.value()) + " here";
    case Doing::Standing:
      return clause(party, "stands here", "stand here");
    case Doing::Moving:
      if (party.ranks.empty()) return "the worker is still at work, and was here";
      return clause(party, "is still at work, and was here", "are still at work, and were here");
    case Doing::AwaitingWorker:
      return party.ranks.empty()
                 ? "the program waits here for the batch"
                 : clause(party, "waits here for its batch", "wait here for batches");
    case Doing::Unseen:
      return clause(party, "ran its last op here", "ran their last ops here");
    case Doing::Ended:
      return clause(party, "has ended; its last op was here",
                    "have ended; their last ops were here");
    case Doing::Failed:
      return clause(party, "has failed; its last op was here",
                    "have failed; their last ops were here");
    case Doing::Silent:
      break;
  }
  return clause(party, "has not answered", "have not answered");
}

std::string party_text(const Party& party) {
  const auto& [least, most] = std::tie(party.least_backward_calls, party.most_backward_calls);
  if (most == 0) return whereabouts_text(party);
  return fmt::format("{}, with {}{} begun", whereabouts_text(party),
                     least == most ? "" : fmt::format("{} to ", least),
                     counted(most, "backward call"));
}

void word_fork(Draft& draft, const HangFacts& facts) {
  const Fork& fork = facts.forks.at(0);
  draft.label = fork_text(fork);
  if (!facts.is_certain)
    draft.notes.emplace_back(
        facts.forks.size() > 1
            ? "The evidence leaves several lines, of which the first is likeliest."
            : "No other line was found that could explain it, but this one is not proven.");
  if (facts.unlisted_forks > 0)
    draft.notes.push_back(
        fmt::format("The list leaves out {}.", counted(facts.unlisted_forks, "candidate")));
  static constexpr std::array kHelp{
      "let all ranks decide alike, as by an all_reduce of the condition, or keep collectives out "
      "of "
      "what it governs",
      "let all ranks skip the step together, or let the exception end the job",
      "give all ranks the same number of rounds, or put a loop of DDP's inside model.join()"};
  draft.help.emplace_back(kHelp.at(static_cast<std::size_t>(fork.kind)));
}

void word_differing_call(Draft& draft, const HangFacts& facts) {
  if (facts.standstill == Standstill::Deadlock) {
    const CallFacts& call = facts.sides.at(0).call.value();
    draft.label = fmt::format("each of these ranks waits here, in {}", call.op);
    draft.help.emplace_back(
        is_between_two(call)
            ? "let one side send first and the other receive, or use batch_isend_irecv"
            : "call the groups in the same order on all ranks");
    return;
  }
  static constexpr std::array kNouns{"ops", "sizes", "dtypes", "roots"};
  draft.label = fmt::format("the ranks give this call different {}",
                            kNouns.at(static_cast<std::size_t>(facts.difference)));
}

void word_line(Draft& draft, const Diagnosis& diagnosis) {
  const HangFacts& facts = diagnosis.evidence.hang.value();
  switch (facts.line) {
    case HangLine::Fork:
      return word_fork(draft, facts);
    case HangLine::Call:
      return word_differing_call(draft, facts);
    case HangLine::SizeOrigin:
      draft.label = "the size that differs between the ranks comes from here";
      return;
    case HangLine::CallOfSubgroup:
      draft.label = fmt::format("only {} made this call, and they have a group of their own",
                                ranks_text(facts.sides.at(0).ranks));
      draft.help.emplace_back("if the call is meant for that group, give it as group=");
      return;
    case HangLine::Stuck:
      draft.label = fmt::format("rank {} has stayed at or near this line for much of that time",
                                diagnosis.blame.rank.value_or(0));
      return;
    case HangLine::StuckWorker:
      draft.label = diagnosis.blame.rank ? fmt::format("a loader's worker of rank {} stands here",
                                                       *diagnosis.blame.rank)
                                         : "the worker stands here";
      return;
    case HangLine::None:
      break;
  }
}

void word_help(Draft& draft, const HangFacts& facts) {
  const bool has_size = facts.line == HangLine::SizeOrigin || facts.line == HangLine::Call;
  const bool is_stuck = facts.line == HangLine::Stuck || facts.line == HangLine::StuckWorker;
  if (is_stuck && facts.end != WaitEnd::Timeout)
    draft.notes.emplace_back("It may only have been slow.");
  if (has_size && !facts.is_certain)
    draft.notes.emplace_back(
        "The calls come from different lines, which may not be meant to meet.");
  if (facts.standstill == Standstill::Agreement) {
    draft.notes.emplace_back("No line is blamed. That points to the network or to a device.");
  } else if (facts.standstill == Standstill::Absence && facts.end == WaitEnd::Timeout &&
             facts.line != HangLine::StuckWorker) {
    draft.help.emplace_back(
        "if that work is meant to take so long, give the group a longer timeout=");
  } else if (has_size && facts.difference == Difference::Size) {
    draft.help.emplace_back("exchange the sizes first, and pad all tensors to the largest");
  }
}

void word_end(Draft& draft, const HangFacts& facts) {
  static constexpr std::array kEnds{"The job was still waiting when this was written.",
                                    "The wait has ended in a timeout.",
                                    "The wait has ended with a lost connection.",
                                    "A rank has aborted.",
                                    "The job was interrupted.",
                                    "The job was sent SIGTERM.",
                                    "The job has ended without a word."};
  draft.notes.emplace_back(kEnds.at(static_cast<std::size_t>(facts.end)));
}

std::string notice_of(const Diagnosis& diagnosis) {
  const HangFacts& facts = diagnosis.evidence.hang.value();
  std::string text = headline_of(facts);
  if (diagnosis.blame.file) {
    const bool is_own = facts.standstill == Standstill::Loader;
    const char* subject =
        facts.line == HangLine::StuckWorker && !is_own ? "whose loader's worker" : "which";
    text += fmt::format(", {} is at {}", subject, location_text(diagnosis.blame));
  }
  if (diagnosis.samples.size() == 1) text += ", with dataset index " + diagnosis.samples[0];
  return text + "; it may only be slow";
}

}  // namespace

void word_hang(Draft& draft, const Diagnosis& diagnosis) {
  const HangFacts& facts = diagnosis.evidence.hang.value();
  draft.message = facts.is_notice ? notice_of(diagnosis) : headline_of(facts);
  if (facts.is_notice) return;
  word_line(draft, diagnosis);
  word_samples(draft, diagnosis, facts.unlisted_samples);
  for (const Party& party : facts.parties) {
    if (party.doing == Doing::Silent)
      draft.notes.push_back(fmt::format("No answer has come from {}.", ranks_text(party.ranks)));
  }
  if (facts.unlisted_ranks > 0)
    draft.notes.push_back(
        fmt::format("The list leaves out {}.", counted(facts.unlisted_ranks, "rank")));
  word_help(draft, facts);
  word_end(draft, facts);
}

std::string hang_label(const Related& place, const HangFacts& facts) {
  const std::size_t index = place.offender.value_or(0);
  if (place.relation == Relation::Whereabouts) return party_text(facts.parties.at(index));
  if (place.relation == Relation::OtherFork)
    return "another candidate: " + fork_text(facts.forks.at(index));
  if (place.relation == Relation::LastBeforeRaise)
    return fmt::format("rank {} ran its last op before that here", facts.forks.at(0).more.rank);
  if (place.relation == Relation::UnequalCalls) {
    const auto& [op, more, fewer] = facts.unequal_calls.value();
    return fmt::format("rank {} has called {} here {}, and rank {} {}", more.rank, op,
                       times_text(more), fewer.rank,
                       fewer.count == 0 ? "never" : times_text(fewer));
  }
  const Party& side = facts.sides.at(index);
  return fmt::format("{} called {} here", ranks_text(side.ranks), call_text(side.call.value()));
}

}  // namespace torchblame::detail
