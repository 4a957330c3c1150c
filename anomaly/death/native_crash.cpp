#include "anomaly/death/native_crash.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <ucontext.h>
#include <unistd.h>
#include <unwind.h>

#include <array>
#include <charconv>
#include <csignal>
#include <exception>
#include <optional>
#include <utility>

#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

// A frame that overflows its stack touches an address about this near to the stack pointer.
constexpr std::uint64_t kNearStackPointer = 64 << 10;
constexpr int kMaxUnwoundFrames = 64;

struct Unwound {
  FixedList<std::uintptr_t, 16> addresses;
  std::uintptr_t stack_pointer;
  int signal_frames;
  int frames;
};

// Another handler may have raised the signal again, so the outermost interruption is the crash.
_Unwind_Reason_Code add_unwound_frame(_Unwind_Context* context, void* found) {
  auto& unwound = *static_cast<Unwound*>(found);
  int is_interrupted = 0;
  const std::uintptr_t address = _Unwind_GetIPInfo(context, &is_interrupted);
  if (is_interrupted != 0) {
    ++unwound.signal_frames;
    unwound.addresses.clear();
    unwound.stack_pointer = _Unwind_GetCFA(context);
  }
  if (unwound.signal_frames > 0)
    unwound.addresses.push_back(address - (is_interrupted != 0 ? 0 : 1));
  // The unwinder could crash on the next frame, and all handlers lie within a few of each other.
  const bool is_enough = unwound.addresses.is_full() || ++unwound.frames > kMaxUnwoundFrames;
  return is_enough ? _URC_END_OF_STACK : _URC_NO_REASON;
}

// The kernel shows a thread's latest fault to each later handler.
std::optional<std::uint64_t> latest_fault_in([[maybe_unused]] const ucontext_t& context) {
#ifdef __x86_64__
  constexpr greg_t kPageFault = 14;
  if (context.uc_mcontext.gregs[REG_TRAPNO] == kPageFault)
    return context.uc_mcontext.gregs[REG_CR2];
#endif
  return std::nullopt;
}

void name_frames(std::span<const std::uintptr_t> addresses, RecordedSignal& signal) {
  for (const std::uintptr_t address : addresses) {
    Dl_info found{};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the unwinder gives numbers
    if (dladdr(reinterpret_cast<void*>(address), &found) == 0) return;
    static NativeFrame frame;
    frame.library.set(found.dli_fname == nullptr ? "" : found.dli_fname);
    frame.symbol.set(found.dli_sname == nullptr ? "" : found.dli_sname);
    signal.native_frames.push_back(frame);
  }
}

bool raises_signal(const NativeFrame& frame) {
  const std::string_view name = frame.symbol.view();
  return name.ends_with("kill") || is_one_of(name, {"raise", "gsignal", "abort"});
}

// The result is true if this line of /proc/self/maps has the address.
bool record_if_mapped(std::string_view line, RecordedSignal& signal) {
  const auto number_in = [](std::string_view text) {
    std::uint64_t number = 0;
    std::from_chars(text.data(), text.data() + text.size(), number, 16);
    return number;
  };
  if (signal.address < number_in(line) ||
      signal.address >= number_in(line.substr(line.find('-') + 1)))
    return false;
  const std::size_t path = line.find('/');
  const bool is_file =
      path != std::string_view::npos && !line.substr(path).starts_with("/dev/zero");
  signal.address_in = is_file ? AddressIn::File : AddressIn::Memory;
  if (is_file) signal.mapped_file.set(line.substr(path));
  return true;
}

}  // namespace

void record_native_frames(RecordedSignal& signal, const void* context) {
  static Unwound unwound;
  static bool has_unwound = false;
  static bool is_done = false;
  if (!std::exchange(has_unwound, true)) _Unwind_Backtrace(add_unwound_frame, &unwound);
  if (std::exchange(is_done, true)) return;
  const bool is_passed_on = unwound.signal_frames > 1;
  if (const auto fault = latest_fault_in(*static_cast<const ucontext_t*>(context));
      fault && is_passed_on && (signal.number == SIGSEGV || signal.number == SIGBUS)) {
    signal.sender = Sender::Fault;
    signal.has_address = true;
    signal.address = *fault;
  }
  if (signal.has_address && signal.number == SIGSEGV && unwound.signal_frames > 0 &&
      signal.address + kNearStackPointer - unwound.stack_pointer < 2 * kNearStackPointer)
    signal.address_in = AddressIn::EndOfStack;
  name_frames(unwound.addresses.items(), signal);
  const std::span frames = signal.native_frames.items();
  const auto caller = std::ranges::find_if_not(
      frames, [](const NativeFrame& each) { return is_runtime_library(each.library.view()); });
  const bool has_raised = std::any_of(frames.begin(), caller, raises_signal);
  if (signal.sender != Sender::Fault && !frames.empty())
    signal.sender = has_raised || is_passed_on ? Sender::OwnThread : Sender::OtherThread;
  // Any code may be running when a signal is sent, or when the stack comes to its end.
  signal.is_in_torchblame = (signal.sender == Sender::Fault || has_raised) &&
                            signal.address_in != AddressIn::EndOfStack && caller != frames.end() &&
                            contains(caller->library.view(), "/torchblame/_binaries/");
}

void record_uncaught_exception(RecordedSignal& signal) {
  if (!std::current_exception()) return;
  try {
    throw;
  } catch (const std::exception& error) {
    const std::string_view message = error.what();
    signal.uncaught.set(message.substr(0, message.find('\n')));
  } catch (...) {  // NOLINT(*-empty-catch): any other has no message
  }
}

void record_mapping(RecordedSignal& signal) {
  if (!signal.has_address || signal.address_in != AddressIn::Unknown) return;
  const int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
  if (maps < 0) return;
  static std::array<char, 4096> piece;
  static FixedText<1024> line;
  ssize_t size = 0;
  while (signal.address_in == AddressIn::Unknown &&
         (size = read(maps, piece.data(), piece.size())) > 0) {
    for (const char& letter : std::span(piece).first(static_cast<std::size_t>(size))) {
      if (letter != '\n') {
        line.append({&letter, 1});
        continue;
      }
      if (record_if_mapped(line.view(), signal)) break;
      line.clear();
    }
  }
  if (size == 0) signal.address_in = AddressIn::Nothing;
  close(maps);
}

}  // namespace torchblame::detail
