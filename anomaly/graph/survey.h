#pragma once

#include "anomaly/base/thread_state.h"
#include "anomaly/graph/graph.h"
#include "anomaly/record/log.h"

// A survey is a few steps in which a thread logs its forward ops in full, keeps a graph of them up
// to date, and follows the writes to its weights. `ThreadState::surveying` says when.

namespace torchblame::detail {

/// What a thread gathers for the detectors of findings while it is surveyed.
struct Survey {
  bool is_half_full() { return budget.is_spent_by(2 * graph.bytes()); }

  WeightLedger weights;
  Graph graph{weights};
  RecordBudget budget;
};

Survey& thread_survey();

/// Enters an op's writes, or what a collective has sent, in the ledger of weights.
[[gnu::noinline, gnu::cold]] void survey_writes(const Call& call);

/// Adds a forward op that has just been logged in full to the graph.
[[gnu::noinline, gnu::cold]] void survey_op(const OpRecord& record);

/// Empties the graph, which begins anew with the next backward pass.
void drop_surveyed_pass();

/// Logs a forward call whose other arguments do not matter, and shows it to a survey if one runs.
inline void log_and_survey(Call& call, const ThreadState& thread, Logging logging = {}) {
  logging.is_surveyed = thread.surveying == Surveying::Ops;
  if (logging.is_surveyed) [[unlikely]]
    return survey_op(log_op_in_full(call, logging, {}, thread));
  log_op(call, logging);
}

}  // namespace torchblame::detail
