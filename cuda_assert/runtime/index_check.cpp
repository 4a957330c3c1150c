#include "cuda_assert/runtime/index_check.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "anomaly/base/shared_state.h"
#include "anomaly/ops/accelerator.h"
#include "anomaly/record/batches.h"
#include "cuda_assert/kernels/elements.h"
#include "cuda_assert/runtime/cards.h"
#include "cuda_assert/runtime/launch.h"

namespace torchblame::detail {
namespace {

CheckInfo describe_index_check(const Call& call, const IndexRule& rule) {
  CheckInfo check = describe_check({}, {rule.indices, 1}, rule.indices->sizes());
  check.operands = {{rule.limit.argument, rule.indices->scalar_type()}};
  check.op = &call.op;
  check.index_limit = rule.limit;
  if (has_batches()) track_batches(call, thread_state());
  check.batch = thread_state().batch;
  return check;
}

// Indexing, alone among the ops, takes these and moves them to the device itself.
void check_host_indices(const Call& call, const IndexRule& rule) {
  const auto bad = call.tensor("indices") != nullptr && call.tensor("self") != nullptr
                       ? find_bad_index(rule)
                       : std::nullopt;
  if (!bad || !is_usable()) return;
  Arrival arrival{abi::kBadIndex,
                  describe_index_check(call, rule),
                  {1, bad->flat_position, {static_cast<abi::Word>(bad->value)}}};
  arrival.check.device = call.tensor("self")->device();
  attempt([&] {
    const auto cards = lock_cards();
    warm_card(*cards, arrival.check.device);
    if (!cards->fatal) cards->fatal = std::move(arrival);
  });
}

}  // namespace

void launch_index_checks(const Call& call) {
  for (const IndexRule& rule : index_rules(call)) {
    auto memory = memory_of(*rule.indices);
    if (memory && memory->on_cpu()) check_host_indices(call, rule);
    // An expanded index has each of its values tested once.
    c10::DimVector sizes(rule.indices->sizes());
    for (std::size_t dim = 0; memory && dim < sizes.size(); ++dim) {
      if (memory->layout.strides[dim] == 0) sizes[dim] = std::min<std::int64_t>(sizes[dim], 1);
    }
    if (memory) memory->layout.sizes = sizes;
    abi::ConditionArgs args{};
    if (!memory || !rule.indices->is_cuda() || accelerator().is_capturing(rule.indices->device()) ||
        !describe_elements({&*memory, 1}, memory->layout.sizes, args.shape, args.operands)) {
      continue;
    }
    args.scalars[0].integer = rule.limit.low;
    args.scalars[1].integer = rule.limit.size;
    args.scalars[2].integer = rule.ignored.value_or(std::numeric_limits<abi::Index>::min());
    CheckInfo check = describe_index_check(call, rule);
    check.shape = sizes;
    launch_check(
        std::move(check), [](const Device& device, bool) { return device.check_indices; },
        args.shape.numel, args.launch, &args);
  }
}

}  // namespace torchblame::detail
