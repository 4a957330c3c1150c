#include "cuda_assert/runtime/device_fault.h"

#include "anomaly/base/shared_state.h"
#include "anomaly/explain/make_report.h"
#include "cuda_assert/runtime/cards.h"
#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

Diagnosis explain_unknown_fault() {
  Diagnosis diagnosis = start_diagnosis(ReportKind::DeviceFault);
  diagnosis.evidence.device = DeviceFacts{.state = DeviceFacts::State::Dead};
  return diagnosis;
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

Diagnosis explain_arrival(const Arrival& arrival, bool is_dead) {
  Diagnosis diagnosis = explain_check(arrival.check, arrival.failure);
  DeviceFacts& device = diagnosis.evidence.device.value();
  if (arrival.ring != abi::kOrdinary) {
    device.state = DeviceFacts::State::Dead;
  } else if (arrival.check.on_fail == OnFail::Raise && !is_dead) {
    device.state = DeviceFacts::State::Usable;
  }
  return diagnosis;
}

std::optional<Diagnosis> explain_death(bool is_certain) {
  // Our own trap is known by its record, as the error that it causes differs between cards.
  const auto fatal = take_fatal();
  if (!fatal && !is_certain) return std::nullopt;
  Diagnosis diagnosis = fatal ? explain_arrival(*fatal, true) : explain_unknown_fault();
  const auto cards = lock_cards();
  cards->is_dead = cards->is_death_explained = true;
  return diagnosis;
}

std::optional<Diagnosis> explain_device_error(std::string_view message) {
  if (!contains_any(message, {"CUDA error", "CUDA_ERROR", "CUDA driver error", "CUBLAS_STATUS",
                              "cuDNN error", "Triton Error [CUDA]"})) {
    return std::nullopt;
  }
  // torch ends every such error with advice that speaks of device-side assertions.
  const bool is_fatal = contains_any(
      message.substr(0, message.find('\n', message.find("CUDA"))),
      {"device-side assert", "illegal memory access", "illegal instruction",
       "unspecified launch failure", "misaligned address", "uncorrectable ECC", "timed out"});
  return explain_death(is_fatal);
}

}  // namespace torchblame::detail
