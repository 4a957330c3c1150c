#include "anomaly/observer/op_failure.h"

#include <c10/util/Exception.h>

#include "anomaly/base/per_thread.h"
#include "anomaly/nonfinite/call_probe.h"
#include "anomaly/nonfinite/deferred/inbox.h"
#include "anomaly/nonfinite/deferred/journal.h"
#include "anomaly/ops/indices.h"
#include "anomaly/record/batches.h"
#include "anomaly/record/log.h"
#include "anomaly/stacks/throw_site.h"
#include "exceptions/report/memory.h"
#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

// Programs catch errors in loops, so a failure must stay cheap.
constexpr std::int64_t kCensusLimit = 1 << 16;
constexpr std::int64_t kScanLimit = 1 << 26;

struct LastFailure {
  std::optional<OpFailure> failure;
};

// What only an unfinished expression holds is freed before anybody catches the exception.
void note_memory_in_use(OpFailure& failure) try {
  constexpr std::size_t kLargeBytes = 1 << 16;
  failure.resident = process_size().resident;
  each_living_result([&](const Pin& pin) {
    if (pin.storage->device_type() == c10::kMeta || pin.storage->nbytes() < kLargeBytes) return;
    const bool has_graph = pin.op->has(OpRecord::kHasGradMode) &&
                           std::ranges::any_of(pin.op->operands(), [](const TensorRecord& each) {
                             return each.has(TensorRecord::kRequiresGrad);
                           });
    failure.large_results.push_back({refer_to(pin.storage, &kStorageTraits), pin.storage->device(),
                                     static_cast<std::int64_t>(pin.storage->nbytes()),
                                     pin.op->trace(), has_graph});
  });
} catch (const std::bad_alloc&) {
  failure.large_results = {};
}

}  // namespace

OpFailure describe_failure(const Call& call, std::string_view message) {
  OpFailure failure{&call.op,
                    std::string(message.substr(0, message.find('\n'))),
                    Trace::capture(),
                    facts_of(call, nullptr, kCensusLimit),
                    describe_bad_index(call),
                    nullptr};
  static const OpInfo& reader = pseudo_op("the op that failed");
  if (const auto& bad = failure.bad_index)
    failure.bad_sample = sample_at(*call.operands[bad->operand].tensor, bad->position);
  Origins all;
  for (const Operand& operand : call.operands) {
    // The op may have written a part before it met the bad index.
    if (failure.bad_index && operand.access != Access::Read)
      failure.facts.operands[failure.operands.size()].census.reset();
    failure.operands.push_back(seen_now(*operand.tensor));
    const auto memory = memory_of(*operand.tensor);
    if (operand.access == Access::Overwrite || !memory || !memory->on_cpu() ||
        !memory->is_floating() || memory->impl->numel() > kScanLimit) {
      continue;
    }
    const Kinds kinds = scan_memory(*memory).kinds;
    if (kinds != 0) update_marks(*operand.tensor);
    all.offer(origins_of(*operand.tensor, kinds, reader));
  }
  failure.non_finite = all.best();
  return failure;
}

void record_op_failure(const Call& call, const std::exception& error) {
  std::optional<OpFailure>& last = per_thread<LastFailure>().failure;
  const std::string_view message = message_of(error);
  // An op inside a custom op has failed first, and knows more.
  if (call.op.custom && last && contains(message, last->message)) return;
  // The op that left the status has returned, and its results are alive only until this throws.
  if (call.op.family == Family::StatusCheck && has_entries()) {
    trace_now(latest_results(
                  [](const Entry& entry) { return entry.op->family == Family::Factorization; }),
              Purpose::Upkeep);
  }
  last = describe_failure(call, message);
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr || shortage_in({}, message))
    note_memory_in_use(*last);
  note_throw_site(error);
}

const std::optional<OpFailure>& last_op_failure() {
  return per_thread<LastFailure>().failure;
}

std::string_view message_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? std::string_view(from_torch->msg()) : error.what();
}

}  // namespace torchblame::detail
