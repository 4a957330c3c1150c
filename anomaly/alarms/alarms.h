#pragma once

#include <span>
#include <string>
#include <vector>

#include "anomaly/alarms/policy.h"
#include "anomaly/autograd/graph.h"
#include "anomaly/base/frontend.h"
#include "anomaly/provenance/inspect.h"
#include "anomaly/provenance/marks.h"

// Turns harm into a report, and delivers that as the options say.

namespace torchblame::detail {

struct Harm {
  std::string subject;  ///< "the loss". Followed by the name of `named`, if it has one.
  WeakStorage named;
  Kinds kinds = 0;
  OriginPtr origin;
  Context where;
  std::string where_label;
  const Blame* traced_line = nullptr;  ///< Stands for `where`, which is a compiled call.
  bool origin_is_hidden = false;       ///< In that compiled code.
  Edges roots;
  /// Whether these are intact is worth saying.
  std::span<const at::Tensor> weights;
  bool shows_losses = false;
  std::vector<std::string> notes;
  std::vector<std::string> help;
};

/// Harm that `bad` does here and now.
Harm harm_of(const BadTensor& bad, std::string subject, std::string where_label);

/// Throws `AnomalyError`, warns or calls the handler.
void sound_alarm(Policy& policy, const Harm& harm);

/// Logs harm that the loop deals with itself, once for each line.
void log_once(Policy& policy, const Harm& harm, LogLevel level);

/// Until the next backward call, no other alarm is about these same values spreading.
void mark_reported(const Origin& origin);
void mark_reported(const Inspection& inspection);
bool was_just_reported(const Origin& origin);

/// Warns of the device checks that have failed, up to the first that throws `CheckError`.
void deliver_failed_checks(bool wait);

}  // namespace torchblame::detail
