#include "anomaly/session/native_errors.h"

#include <c10/util/Type.h>

#include <deque>
#include <memory>
#include <typeinfo>

#include "anomaly/base/addresses.h"
#include "anomaly/base/own_errors.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/explain/errors.h"
#include "anomaly/explain/make_report.h"
#include "anomaly/session/native_frontend.h"
#include "anomaly/stacks/native_frames.h"
#include "anomaly/stacks/throw_site.h"
#include "exceptions/report/text.h"
#include "torchblame/anomaly.h"

namespace torchblame {
namespace detail {
namespace {

constexpr std::size_t kMaxExplained = 32;

// An error is known again by the report in its text. One whose text cannot be changed must have
// both the address and the text that it had, as holding it would keep alive whatever it holds.
struct Explained {
  Report report;
  std::string text;
  AddressKey address;
};

struct Explanations {
  std::deque<Explained> newest_first;

  void add(Explained explained) {
    newest_first.push_front(std::move(explained));
    if (newest_first.size() > kMaxExplained) newest_first.pop_back();
  }
};

}  // namespace

void trace_native_errors() {
  if (!frontend().is_native()) return;
  use_native_frames();
  keep_throw_sites();
}

void explain_native_error_in_flight() noexcept {
  try {
    const auto site = last_throw_site();
    // If no error owns the site, the exception in flight is of another type.
    if (!site || site.use_count() <= 2 || std::exchange(site->is_explained, true)) return;
    Raised raised{.type = "c10::Error", .stack = site->trace.resolve()};
    const auto& failure = last_op_failure();
    if (failure) raised.message = failure->message;
    Diagnosis diagnosis = explain_error(raised);
    add_native_module_calls(diagnosis, raised.stack);
    Report report = make_report(std::move(diagnosis));
    site->report_text = to_string(report);
    Locked<Explanations>()->add({std::move(report), site->report_text, {}});
  } catch (const std::exception& own) {  // The user's error matters more.
    count_own_error("the report of an error", own.what());
  }
}

void explain_native_backward_error(const std::exception& error, const BackwardCall& call) noexcept {
  try {
    if (report_of(error)) return;
    const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
    const auto site = from_torch != nullptr ? last_throw_site() : nullptr;
    if (site) site->is_explained = true;
    Report report =
        make_report(explain_backward_error({.type = c10::demangle(typeid(error).name()),
                                            .message = std::string(message_of(error)),
                                            .stack = site ? site->trace.resolve() : Stack()},
                                           call.request(), call.trace()));
    if (from_torch == nullptr) {
      Locked<Explanations>()->add({std::move(report), error.what(), key_of(&error)});
      return;
    }
    const std::string text = to_string(report);
    const_cast<c10::Error*>(from_torch)->add_context("\ntorchblame: " + text);
    Locked<Explanations>()->add({std::move(report), text, {}});
  } catch (const std::exception& own) {  // The user's error matters more.
    count_own_error("the report of an error", own.what());
  }
}

}  // namespace detail

std::optional<Report> report_of(const std::exception& error) {
  if (const auto* own = dynamic_cast<const Error*>(&error)) return own->report();
  const std::string_view what = error.what();
  const detail::Locked<detail::Explanations> known;
  for (const detail::Explained& each : known->newest_first) {
    if ((each.address == detail::AddressKey{} || each.address == detail::key_of(&error)) &&
        detail::contains(what, each.text)) {
      return each.report;
    }
  }
  return std::nullopt;
}

}  // namespace torchblame
