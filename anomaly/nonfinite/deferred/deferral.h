#pragma once

#include <cstdint>

#include "anomaly/base/thread_state.h"
#include "anomaly/ops/call.h"
#include "anomaly/record/arguments.h"

// Decides for each op that is not scanned at once how much the journal needs to know of it.

namespace torchblame::detail {

/// A view of its storage is all there is to a tensor that has only these keys.
inline constexpr c10::DispatchKeySet kPlainKeys({c10::DispatchKey::CPU, c10::DispatchKey::CUDA,
                                                 c10::DispatchKey::AutogradCPU,
                                                 c10::DispatchKey::ADInplaceOrView,
                                                 c10::DispatchKey::AutocastCPU,
                                                 c10::DispatchKey::AutocastCUDA});

/// False for an op on a device that cannot be scanned now, of which the journal learns nothing.
bool is_written_down(const Call& call);

/// How the journal learns of an op that has run.
enum class Deferral : std::uint8_t {
  None,
  InLog,    ///< A full record in the log will do, which is read only if something turns out bad.
  AsEntry,  ///< The op needs more than a plain record can hold, such as a scan or a generator.
};

/// The call is one whose results the observer does not scan.
Deferral deferral_of(const Call& call, const Arguments& arguments, const ThreadState& thread);

}  // namespace torchblame::detail
