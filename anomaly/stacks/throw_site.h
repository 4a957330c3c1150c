#pragma once

#include <c10/util/Backtrace.h>
#include <c10/util/Lazy.h>

#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "anomaly/stacks/trace.h"

// A destructor cannot see the exception that unwinds it. But every `c10::Error` asks a hook for its
// backtrace, and prints that lazily: ours keeps the stack, and can take a report afterwards.

namespace torchblame::detail {

/// Where a `c10::Error` was made. The error owns this, and prints it as its backtrace.
class ThrowSite final : public c10::OptimisticLazyValue<std::string> {
 public:
  ThrowSite();

  std::vector<void*> addresses;
  Trace trace = Trace::capture();
  std::optional<StackFrame> thrower;
  bool is_explained = false;
  std::string report_text;

 private:
  std::string compute() const override;

  c10::Backtrace backtrace_ = c10::get_lazy_backtrace(2);
};

/// From now on, each `c10::Error` gets a `ThrowSite`.
void keep_throw_sites();

/// The site of this thread's latest `c10::Error`, or null.
std::shared_ptr<ThrowSite> last_throw_site();

/// The machine code between Python and this thread's latest `c10::Error`, and the Python stack at
/// that moment.
struct NativeFrames {
  Stack native;
  Stack python;
};
std::optional<NativeFrames> native_frames_of_last_error();

/// Lets the latest error's innermost frame have the file and line that torch recorded.
void note_throw_site(const std::exception& error);

}  // namespace torchblame::detail
