#include "anomaly/session/native_errors.h"

#include <c10/util/Backtrace.h>
#include <c10/util/Logging.h>
#include <c10/util/Type.h>
#include <torch/csrc/profiler/unwind/unwind.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <regex>
#include <typeinfo>

#include "anomaly/explain/errors.h"
#include "anomaly/session/native_step.h"
#include "anomaly/stacks/native_frames.h"
#include "exceptions/shared_state.h"
#include "exceptions/text.h"
#include "torchblame/anomaly.h"

namespace torchblame {
namespace detail {
namespace {

constexpr std::size_t kMaxExplained = 32;

class ThrowSite final : public c10::OptimisticLazyValue<std::string> {
 public:
  std::vector<void*> addresses = torch::unwind::unwind();
  Trace trace = Trace::capture();
  std::optional<StackFrame> thrower;
  bool is_explained = false;
  std::string report_text;

 private:
  std::string compute() const override {
    const std::string frames = has_native_host() ? backtrace_->get() : "";
    return report_text.empty() ? frames : frames + "\ntorchblame: " + report_text + "\n";
  }

  c10::Backtrace backtrace_ = c10::get_lazy_backtrace(2);
};

struct LastThrow {
  std::shared_ptr<ThrowSite> site;
};

// An error is known again by the report in its text or, if that cannot be changed, by its address.
struct Explained {
  Report report;
  std::string text;
  const std::exception* address;
};

struct Explanations {
  std::deque<Explained> newest_first;

  void add(Explained explained) {
    newest_first.push_front(std::move(explained));
    if (newest_first.size() > kMaxExplained) newest_first.pop_back();
  }
};

void install_hook() {
  [[maybe_unused]] static const bool installed = [] {
    c10::SetStackTraceFetcher(std::function<c10::Backtrace()>(
        [] { return per_thread<LastThrow>().site = std::make_shared<ThrowSite>(); }));
    return true;
  }();
}

}  // namespace

void trace_native_errors() {
  if (!has_native_host()) return;
  use_native_frames();
  install_hook();
}

void keep_native_frames() {
  install_hook();
}

void note_throw_site(const std::exception& error) {
  const auto& site = per_thread<LastThrow>().site;
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  if (!site || has_native_host() || from_torch == nullptr || !from_torch->backtrace()) return;
  static const std::regex pattern("raised from (.+) at (.+):([0-9]{1,9}) ");
  const std::string& text = from_torch->backtrace()->get();
  if (std::smatch parts; std::regex_search(text, parts, pattern)) {
    site->thrower = {.file = parts[2], .line = std::stoi(parts[3]), .function = parts[1]};
  }
}

std::optional<NativeFrames> native_frames_of_last_error() {
  const auto site = per_thread<LastThrow>().site;
  if (!site) return std::nullopt;
  Stack native = symbolize(site->addresses);
  const auto interpreter =
      std::find_if(native.rbegin(), native.rend(), [](const StackFrame& frame) {
        return contains_any(frame.file, {"/libpython", "/bin/python"}) ||
               frame.function.starts_with("_PyEval") || frame.function.starts_with("PyObject_");
      });
  native.erase(native.begin(), interpreter.base());
  std::erase_if(native, [](const StackFrame& frame) {
    return frame.function.empty() ||
           contains_any(frame.file, {"/libtorchblame.so", "/libc10.so"}) ||
           frame.function.starts_with("c10::") || frame.function.starts_with("torch::unwind");
  });
  if (site->thrower && (native.empty() || native.back().line == 0))
    native.push_back(*site->thrower);
  return NativeFrames{std::move(native), site->trace.resolve()};
}

void explain_native_error_in_flight() noexcept {
  try {
    const auto site = per_thread<LastThrow>().site;
    // If no error owns the site, the exception in flight is of another type.
    if (!site || site.use_count() <= 2 || std::exchange(site->is_explained, true)) return;
    Raised raised{.type = "c10::Error", .stack = site->trace.resolve()};
    const auto& failure = last_op_failure();
    if (failure) raised.message = failure->message;
    Report report = explain_error(raised);
    add_native_step_context(report, raised.stack,
                            failure && report.blame.op ? &failure->facts : nullptr);
    site->report_text = to_string(report);
    Locked<Explanations>()->add({std::move(report), site->report_text, nullptr});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the user's error matters more
  }
}

void explain_native_backward_error(const std::exception& error, const BackwardCall& call) noexcept {
  try {
    if (report_of(error)) return;
    const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
    const auto site = from_torch != nullptr ? per_thread<LastThrow>().site : nullptr;
    if (site) site->is_explained = true;
    Report report = explain_backward_error({.type = c10::demangle(typeid(error).name()),
                                            .message = std::string(message_of(error)),
                                            .stack = site ? site->trace.resolve() : Stack()},
                                           call);
    if (from_torch == nullptr) {
      Locked<Explanations>()->add({std::move(report), error.what(), &error});
      return;
    }
    const std::string text = to_string(report);
    const_cast<c10::Error*>(from_torch)->add_context("\ntorchblame: " + text);
    Locked<Explanations>()->add({std::move(report), text, nullptr});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the user's error matters more
  }
}

}  // namespace detail

std::optional<Report> report_of(const std::exception& error) {
  if (const auto* own = dynamic_cast<const Error*>(&error)) return own->report();
  const std::string_view what = error.what();
  const detail::Locked<detail::Explanations> known;
  for (const detail::Explained& each : known->newest_first) {
    if ((each.address == nullptr || each.address == &error) && detail::contains(what, each.text)) {
      return each.report;
    }
  }
  return std::nullopt;
}

}  // namespace torchblame
