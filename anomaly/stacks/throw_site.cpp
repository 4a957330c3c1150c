#include "anomaly/stacks/throw_site.h"

#include <c10/util/Logging.h>
#include <torch/csrc/profiler/unwind/unwind.h>

#include <algorithm>
#include <regex>

#include "anomaly/base/frontend.h"
#include "anomaly/base/per_thread.h"
#include "anomaly/stacks/native_frames.h"
#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

struct LastThrow {
  std::shared_ptr<ThrowSite> site;
};

}  // namespace

ThrowSite::ThrowSite() : addresses(torch::unwind::unwind()) {}

std::string ThrowSite::compute() const {
  const std::string frames = frontend().is_native() ? backtrace_->get() : "";
  return report_text.empty() ? frames : frames + "\ntorchblame: " + report_text + "\n";
}

void keep_throw_sites() {
  [[maybe_unused]] static const bool installed = [] {
    c10::SetStackTraceFetcher(std::function<c10::Backtrace()>(
        [] { return per_thread<LastThrow>().site = std::make_shared<ThrowSite>(); }));
    return true;
  }();
}

std::shared_ptr<ThrowSite> last_throw_site() {
  return per_thread<LastThrow>().site;
}

void note_throw_site(const std::exception& error) {
  const auto& site = per_thread<LastThrow>().site;
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  if (!site || frontend().is_native() || from_torch == nullptr || !from_torch->backtrace()) return;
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

}  // namespace torchblame::detail
