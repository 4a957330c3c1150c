#pragma once

#include <ATen/core/ivalue.h>

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "anomaly/base/record_memory.h"
#include "anomaly/nonfinite/origin.h"
#include "anomaly/ops/accelerator.h"
#include "anomaly/record/arguments.h"
#include "anomaly/record/compiled_call.h"
#include "anomaly/tensors/weak_view.h"

namespace torchblame::detail {

/// How the kinds that a tensor held are known.
enum class Basis : std::uint8_t {
  Scanned,     ///< A scan read it at that very moment.
  Inferred,    ///< A scan read the same memory at another moment, and no op wrote to it between.
  Recomputed,  ///< The ops that made it have run again.
};

/// One tensor of an entry, as the op read it or as the op left it.
struct Use {
  explicit Use(const Operand& operand);
  Use(const TensorRecord& tensor, WeakStorage storage);
  explicit Use(WeakView read) : view(std::move(read)) {}

  /// True if a scan of it would tell anything.
  bool is_floating() const {
    return view.storage() && encoding_of(view.type()) != nullptr && !holds_padding;
  }
  /// False if its memory may have changed without any op.
  bool is_unchanged() const;
  bool is_bad() const { return kinds.value_or(0) != 0; }

  WeakView view;
  std::int32_t column = kNoColumn;
  std::uint16_t argument = 0;
  Access access = Access::Read;
  bool is_result = false;
  bool is_number = false;
  bool is_parameter = false;
  /// The view is all there is to the tensor, so an op can be given it again.
  bool is_plain = false;
  bool holds_padding = false;
  bool is_shared = false;    ///< See `may_be_shared`.
  std::uint32_t digest = 0;  ///< Shared memory on the host had this as the op read it.
  Viewing viewing = Viewing::Whole;
  bool has_dropped_marks = false;
  Basis basis = Basis::Scanned;
  std::optional<Kinds> kinds;
  Ticket ticket = 0;  ///< This scan will tell the kinds.
  /// These are the bytes of a small storage on the host, which is mostly gone when it is needed.
  RecordVector<std::byte> constant;
  std::shared_ptr<const Context> function;  ///< This call of a custom Function has returned it.
  std::shared_ptr<const Origins> origins;   ///< These are set once the use has been judged.
};

/// What a reading has found in each of its tensors. An answer is empty if its scan did not run.
struct Answers {
  struct Answer {
    Scanned found;
    Origins origins;
  };
  std::vector<std::optional<Answer>> each;
  std::atomic<bool> are_in{false};
};

/// What an entry stands for. All but the first are readings: they write nothing, and are scanned.
enum class Purpose : std::uint8_t {
  Op,
  Harm,       ///< A bad value here is worth much work to trace.
  Scaled,     ///< These are gradients, whose overflow a `GradScaler` expects.
  Upkeep,     ///< A bad value here only needs marks, as it may matter later.
  Gated,      ///< The tensor is scanned only if the reading before it is bad.
  Assertion,  ///< The op is about to assert that the values are finite.
};

/// One call of an op, or one reading of tensors. It keeps no tensor alive.
struct Entry : InRecordMemory {
  std::span<Use> operands() { return std::span(uses).first(operand_count); }
  std::span<Use> results() { return std::span(uses).subspan(operand_count); }
  /// The floating-point operands that the values of `result` can come from.
  std::vector<Use*> feeding(const Use& result);
  /// About this much memory goes into the entry.
  std::size_t bytes() const;
  /// True if the op was queued where work on this device is being queued now.
  bool is_on_current_stream(c10::Device device) const {
    return device.is_cpu() || stream == current_stream_id(device);
  }
  /// Each argument of the op. A tensor stands here as none, and a list of tensors as its length.
  std::vector<c10::IValue> boxed_arguments() const;

  std::uint64_t tick = 0;
  const OpInfo* op = nullptr;
  Purpose purpose = Purpose::Op;
  bool is_settled = false;  ///< The results of its scans have been collected.
  bool is_excused = false;  ///< The op ran inside `ignore`.
  bool is_in_optimizer = false;
  c10::StreamId stream = 0;
  Context context;
  /// This numbers the op's node, if it may have made a loss.
  std::optional<std::uint64_t> node_sequence;
  RecordVector<Use> uses;  ///< The operands come first.
  std::size_t operand_count = 0;
  RecordVector<ArgumentRecord> arguments;
  std::vector<std::pair<std::size_t, c10::IValue>> other_arguments;
  std::optional<at::Generator> generator;  ///< This is a copy from before the op drew from it.
  std::shared_ptr<Answers> answers;
  std::shared_ptr<const CompiledCall>
      compiled;                      ///< The op stands for a graph that can be run again.
  std::vector<Origins> born_inside;  ///< That run has found these, for each result.
};

using Entries = RecordVector<std::unique_ptr<Entry>>;

/// The entry of a call that is still at hand. `unheld` are further operands.
std::unique_ptr<Entry> entry_of(Call& call, const Arguments& arguments,
                                std::span<const WeakView> unheld);

/// The entry of a deferred op from the log.
std::unique_ptr<Entry> entry_of(const OpRecord& record, StorageIdentities& storages);

/// The same with only one of its tensors, whose storage is alive.
std::unique_ptr<Entry> entry_of(const OpRecord& record, const TensorRecord& living);

}  // namespace torchblame::detail
