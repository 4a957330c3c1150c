#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "exceptions/report/facts.h"

// What is known of a process that a signal has ended.

namespace torchblame::detail {

/// Where a signal has come from.
enum class Sender : std::uint8_t {
  Unknown,    ///< No handler has seen the signal.
  Fault,      ///< The kernel has answered an instruction with it.
  OwnThread,  ///< The thread that got it has raised it, as `abort` does.
  OtherThread,
  OtherProcess,
};

/// What lies at the address of a fault.
enum class AddressIn : std::uint8_t { Unknown, Nothing, Memory, File, EndOfStack };

enum class Flaw : std::uint8_t {
  None,
  ShortStorage,  ///< The storage has fewer bytes than the tensor reaches.
  HoldsAddress,  ///< The address of the fault lies in the tensor's storage.
  BadIndex,      ///< An index of a sparse tensor lies outside its size.
};

/// An operand of the op in which a process has crashed.
struct CrashedOperand {
  TensorFacts tensor;
  Flaw flaw = Flaw::None;
  std::int64_t found = 0;  ///< This is the size of the storage, or the index.
  std::int64_t limit = 0;  ///< This is the size that is needed, or that of the dimension.
  TORCHBLAME_FIELDS(tensor, flaw, found, limit)
};

/// Why a line is blamed for a death.
enum class DeathLine : std::uint8_t {
  None,
  Crash,
  Operand,  ///< The line has given the first operand its flaw.
  Stall,
  Request,  ///< The line had asked for much memory, and its op had not finished.
  Holder,   ///< The process was growing, and the latest search for holders has led to the line.
};

struct DeathFacts {
  std::string signal;  ///< The name is empty if nobody has seen which it was.
  std::int64_t process = 0;
  bool is_worker = false;
  bool is_child = false;
  Sender sender = Sender::Unknown;
  std::optional<std::int64_t> sending_process;
  std::optional<std::uint64_t> address;
  AddressIn address_in = AddressIn::Unknown;
  std::string mapped_file;
  /// These two are of the innermost native frame outside the C and C++ runtimes.
  std::string library;
  std::string function;
  std::string runtime_library;  ///< The signal came further in, in this part of those runtimes.
  bool is_in_torchblame = false;
  std::string uncaught;  ///< A C++ exception with this message was in flight.
  std::string op;
  bool is_compiled = false;
  bool is_parallel = false;  ///< The thread was one of those that share an op's work.
  std::string node;
  std::vector<CrashedOperand> operands;  ///< One that has a flaw comes first.
  DeathLine line = DeathLine::None;
  std::int64_t unlisted_samples = 0;
  std::int64_t backward_calls = 0;
  std::int64_t optimizer_steps = 0;
  bool in_backward = false;
  std::optional<double> idle_seconds;  ///< This is set if the process had stalled.
  std::optional<std::int64_t> request;
  std::int64_t size = 0;  ///< The process had this many bytes of its own when it last looked.
  std::int64_t kills_for_memory = 0;  ///< The kernel has counted this many since that look.
  bool is_out_of_memory = false;
  std::optional<std::int64_t> room;  ///< This was still free then, too much for growth to explain.
  TORCHBLAME_FIELDS(signal, process, is_worker, is_child, sender, sending_process, address,
                    address_in, mapped_file, library, function, runtime_library, is_in_torchblame,
                    uncaught, op, is_compiled, is_parallel, node, operands, line, unlisted_samples,
                    backward_calls, optimizer_steps, in_backward, idle_seconds, request, size,
                    kills_for_memory, is_out_of_memory, room)

  /// True unless the thread that got the signal has brought it on itself.
  bool is_sent() const {
    return signal == "SIGTERM" || sender == Sender::OtherThread || sender == Sender::OtherProcess;
  }
};

}  // namespace torchblame::detail
