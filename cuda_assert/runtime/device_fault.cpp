#include "cuda_assert/runtime/device_fault.h"

#include <fmt/format.h>

#include "anomaly/explain/locate.h"
#include "cuda_assert/runtime/cards.h"
#include "exceptions/shared_state.h"
#include "exceptions/text.h"

namespace torchblame::detail {
namespace {

constexpr std::string_view kMustRestart =
    "The CUDA context is dead: every later CUDA call fails, and the process must restart.";

void explain_unknown_fault(Report& report) {
  report.kind = "device_fault";
  report.message = "a kernel that was launched earlier has failed" + position_text(report.blame);
  report.notes.emplace_back(kMustRestart);
  report.help.emplace_back("run again with CUDA_LAUNCH_BLOCKING=1 to stop at the launch itself");
}

std::optional<Arrival> take_fatal() {
  if (!has_cards()) return std::nullopt;
  const auto cards = lock_cards();
  gather(*cards, true);
  // torch's exception carries the trap's report, so it is not raised a second time.
  std::erase_if(cards->unexplained, [](const Arrival& each) { return each.ring == abi::kTrap; });
  return cards->fatal;
}

}  // namespace

Report explain_arrival(const Arrival& arrival, bool is_dead) {
  Report report = explain_check(arrival.check, arrival.failure);
  if (arrival.ring != abi::kOrdinary) {
    report.notes.emplace_back(kMustRestart);
  } else if (arrival.check.on_fail == OnFail::Raise && !is_dead) {
    report.notes.push_back(
        fmt::format("It ran on {}, which is still usable. Work queued after it has run too.",
                    arrival.check.device.str()));
  }
  return report;
}

bool explain_death(Report& report, bool is_certain) {
  // Our own trap is known by its record, as the error that it causes differs between cards.
  const auto fatal = take_fatal();
  if (!fatal && !is_certain) return false;
  if (fatal) {
    report = explain_arrival(*fatal, true);
  } else {
    explain_unknown_fault(report);
  }
  const auto cards = lock_cards();
  cards->is_dead = cards->is_death_explained = true;
  return true;
}

bool explain_device_error(Report& report, std::string_view message) {
  if (!contains_any(message, {"CUDA error", "CUDA_ERROR", "CUDA driver error", "CUBLAS_STATUS",
                              "cuDNN error", "Triton Error [CUDA]"})) {
    return false;
  }
  const bool is_fatal =
      contains_any(message, {"device-side assert", "illegal memory access", "illegal instruction",
                             "unspecified launch failure", "misaligned address",
                             "uncorrectable ECC", "timed out"});
  return explain_death(report, is_fatal);
}

}  // namespace torchblame::detail
