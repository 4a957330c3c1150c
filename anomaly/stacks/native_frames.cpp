#include "anomaly/stacks/native_frames.h"

#include <c10/util/Type.h>
#include <dlfcn.h>
#include <torch/csrc/profiler/unwind/unwind.h>
#ifdef TORCHBLAME_HAS_LIBBACKTRACE
#include <backtrace.h>
#endif

#include <algorithm>
#include <fstream>
#include <vector>

#include "anomaly/base/shared_state.h"
#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

// "void ns::train<int>(Net&) const" becomes "ns::train".
std::string short_name(std::string signature) {
  constexpr std::string_view kAnonymous = "(anonymous namespace)::";
  for (auto at = signature.find(kAnonymous); at != std::string::npos;
       at = signature.find(kAnonymous)) {
    signature.erase(at, kAnonymous.size());
  }
  std::string name;
  int depth = 0;
  for (const char letter : signature) {
    if (letter == '(' && depth == 0) break;
    depth += letter == '<' ? 1 : 0;
    if (depth == 0) name = letter == ' ' ? "" : name + letter;
    depth -= letter == '>' && depth > 0 ? 1 : 0;
  }
  return name;
}

#ifdef TORCHBLAME_HAS_LIBBACKTRACE
// Innermost first. torch's symbolizer skips inlined calls, and at -O2 the user's line is one.
Stack frames_at(void* address) {
  constexpr auto kIgnore = [](void*, const char*, int) {};
  static backtrace_state* const state = backtrace_create_state(nullptr, 1, kIgnore, nullptr);
  Stack frames;
  backtrace_pcinfo(
      state, reinterpret_cast<std::uintptr_t>(address) - 1,
      [](void* into, std::uintptr_t, const char* file, int line, const char* function) {
        if (file != nullptr) {
          static_cast<Stack*>(into)->push_back(
              {.file = file,
               .line = line,
               .function = c10::demangle(function != nullptr ? function : "")});
        }
        return 0;
      },
      kIgnore, &frames);
  // Line tables alone (-g1) give a function without its class. The symbol table has both.
  backtrace_syminfo(
      state, reinterpret_cast<std::uintptr_t>(address) - 1,
      [](void* into, std::uintptr_t, const char* symbol, std::uintptr_t, std::uintptr_t) {
        auto& found = *static_cast<Stack*>(into);
        if (symbol != nullptr && !found.empty()) found.back().function = c10::demangle(symbol);
      },
      kIgnore, &frames);
  return frames;
}
#else
Stack frames_at(void* address) {
  const auto found = torch::unwind::symbolize({address}, torch::unwind::Mode::fast);
  if (found.empty() || found[0].lineno == 0) return {};
  return {{.file = found[0].filename,
           .line = static_cast<int>(found[0].lineno),
           .function = found[0].funcname}};
}
#endif

std::optional<std::string> source_line(const StackFrame& frame) {
  std::ifstream file(frame.file);
  std::string line;
  for (int number = 0; number < frame.line; ++number) {
    if (!std::getline(file, line)) return std::nullopt;
  }
  if (line.ends_with('\r')) line.pop_back();
  return frame.line > 0 ? std::optional(line) : std::nullopt;
}

void classify(StackFrame& frame, bool in_framework_library) {
  const std::string& name = frame.function;
  const bool is_framework = in_framework_library || name == "_start" ||
                            contains_any(frame.file, {"/include/torch", "/include/ATen/",
                                                      "/include/c10/", "/include/c++/"}) ||
                            (frame.line == 0 && is_one_of(name.substr(0, name.find("::")),
                                                          {"torch", "at", "c10", "std"}));
  frame.owner = is_framework ? Owner::Framework : Owner::User;
  if (!is_framework) frame.source = source_line(frame);
  if (name == "torch::autograd::Engine::execute") frame.role = Role::BackwardEntry;
  if (name.starts_with("torch::optim::") && name.ends_with("::step"))
    frame.role = Role::OptimizerStep;
  if (name.ends_with("::forward")) frame.role = Role::ModuleCall;
}

class Unwinder final : public FrameSource {
 public:
  std::optional<std::size_t> walk(std::span<RawFrame, kMaxFrames> frames,
                                  bool /*may_wait*/) override {
    const std::vector<void*> addresses = torch::unwind::unwind();
    const std::size_t count = std::min(addresses.size(), frames.size());
    for (std::size_t i = 0; i < count; ++i) frames[i] = {addresses[i], nullptr, nullptr};
    return count;
  }

  void keep(std::span<const KeptFrame> /*frames*/) override {}
  void drop(std::span<const KeptFrame> /*frames*/) override {}

  Stack resolve(std::span<const KeptFrame> frames) override {
    std::vector<void*> addresses;
    for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
      addresses.push_back(const_cast<void*>(frame->raw.position));
    }
    return symbolize(addresses);
  }
};

}  // namespace

void use_native_frames() {
  if (current_frame_source() == nullptr) set_frame_source(&immortal<Unwinder>());
}

Stack symbolize(std::span<void* const> addresses) {
  Stack stack;
  for (void* address : addresses) {
    Dl_info info{};
    if (dladdr(address, &info) == 0 || info.dli_fname == nullptr) continue;
    const bool is_framework =
        contains_any(info.dli_fname, {"/libtorch.so", "/libtorch_", "/libtorchblame.so", "/libc10",
                                      "/libc.so", "/libstdc++", "/libgomp", "/libasan"});
    Stack frames = is_framework ? Stack() : frames_at(address);
    if (frames.empty()) {
      frames.push_back(
          {.file = info.dli_fname,
           .function = info.dli_sname != nullptr ? c10::demangle(info.dli_sname) : ""});
    }
    for (StackFrame& frame : frames) {
      frame.function = short_name(frame.function);
      classify(frame, is_framework);
      // Start-up code has neither a line nor a name.
      if (frame.line == 0 && frame.function.empty() && has_blamable_frame(stack)) continue;
      stack.push_back(std::move(frame));
    }
  }
  std::ranges::reverse(stack);
  return stack;
}

}  // namespace torchblame::detail
