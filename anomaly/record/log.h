#pragma once

#include <c10/util/FunctionRef.h>

#include <span>

#include "anomaly/base/thread_state.h"
#include "anomaly/record/records.h"

// The log of ops: the one place where it is written down what each op has made from what. Each
// thread appends to its own, and nothing is looked up until a report or a survey reads it.

namespace torchblame::detail {

/// How a call is to be logged.
struct Logging {
  Act act = Act::Makes;  ///< This is what the op has done for each result that it has not written.
  Rounding rounding = Rounding::Unknown;
  bool is_forward = true;
  bool is_deferred = false;  ///< The journal will want the record, which is kept until that ends.
  bool is_surveyed = false;
  bool has_more_views = false;  ///< Each result also stands for views like it that are left out.
};

/// These append the record of a call that has run, and pin the storages of its results. A deferred
/// op pins its operands too. The record is valid until this thread logs again.
const OpRecord& log_op(Call& call, const Logging& logging);
const OpRecord& log_op_in_full(Call& call, const Logging& logging,
                               std::span<const ArgumentRecord> arguments,
                               const ThreadState& thread);

/// Logs that the running line has given a tensor its storage, or its role, from no known operand.
void log_source(const OpInfo& op, const at::Tensor& tensor, Act act);

/// The whole stack of a call that is running. However often this is asked, it walks at most once.
const Trace& whole_stack_of(Call& call);

/// True if a deferred op keeps the bytes of this operand, which is small and mostly gone by the
/// time that it is needed.
bool keeps_bytes_of(const Call& call, const Operand& operand);

/// Drops this thread's pins of storages that have died, as they split the heap. The first is for
/// when ops have made `ThreadState::unswept_bytes`, and the second looks at the `newest` pins.
void sweep_after_op(ThreadState& thread);
void sweep_pins(std::size_t newest);

/// Is given records in the order of time, and must neither run an op nor wait for the GIL.
using LogReader = c10::function_ref<void(const OpRecord&, StorageIdentities&)>;

/// Reads the forward ops of all threads after a tick, those in the archive too.
StorageIdentities read_forward_ops(std::uint64_t after, LogReader read);

/// The logs still have every op after this tick. Of earlier ones they may have only some.
std::uint64_t forgotten_until();

/// Reads the deferred ops up to a tick, each of them only once.
void take_deferred_ops(std::uint64_t until, LogReader read);

/// Visits each tensor of the deferred ops that have not been taken, if its storage lives. Each
/// thread's newest come first, and an operand that many ops have read comes only for some.
void each_living_deferred(c10::function_ref<void(const OpRecord&, const TensorRecord&)> visit);

/// Visits the results of this thread's ops that still have their storage.
void each_living_result(c10::function_ref<void(const Pin&)> visit);

/// Lets the deferred ops up to a tick be forgotten. The result is true if there are later ones.
bool release_deferred_ops(std::uint64_t until);

}  // namespace torchblame::detail
