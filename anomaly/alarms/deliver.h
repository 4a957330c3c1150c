#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "anomaly/alarms/policy.h"
#include "torchblame/report.h"

// The one way by which a report of our own reaches the program.

namespace torchblame::detail {

enum class Channel : std::uint8_t {
  Raise,
  Warn,
  Handler,
  LogWarning,
  LogInfo,
  Announce,  ///< The user is told of an alarm that the program gets only later.
};

/// The channel that a scope's options choose for an alarm.
Channel alarm_channel(const Options& options);

/// True the first time that a policy is asked about this key for this channel.
bool is_news(Policy& policy, Channel channel, const std::string& key);

/// Gives the program a report of any kind. `Raise` throws `CheckError` for a check and
/// `AnomalyError` for the rest. Whatever code of the program's this runs is not watched.
void deliver(Report report, Channel channel,
             const std::function<void(const Report&)>& handler = {});

/// Delivers under a policy, which warns of or logs each kind of report only once for each blamed
/// line. Reports with the same `key` agree in both, so `make` is not even called for a repeated
/// one.
void deliver(Policy& policy, Channel channel, std::uint64_t key,
             const std::function<Report()>& make);

/// Warns of the device checks that have failed, up to the first that raises.
void deliver_failed_checks(bool wait);

}  // namespace torchblame::detail
