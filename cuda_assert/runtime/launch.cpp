#include "cuda_assert/runtime/launch.h"

#include <c10/util/Exception.h>

#include <map>
#include <tuple>
#include <utility>

#include "anomaly/base/shared_state.h"
#include "cuda_assert/kernels/elements.h"
#include "cuda_assert/kernels/kernel_sources.h"
#include "cuda_assert/runtime/cards.h"

namespace torchblame::detail {
namespace {

struct DevicePredicates
    : std::map<std::tuple<c10::DeviceIndex, std::uint64_t, std::vector<c10::ScalarType>>, Kernel> {
};

Kernel predicate_kernel(const PredicateProgram& program, const Device& device, bool is_capturing) {
  const DevicePredicates::key_type key(device.index(), program.id, program.types);
  if (const Locked<DevicePredicates> known; known->contains(key)) return known->at(key);
  TORCH_CHECK(!is_capturing,
              "the first call of a predicate compiles it, which cannot be done while a "
              "CUDA graph is captured: run the step once before capturing it");
  Kernel kernel = device.load(program.source(), kPredicateSymbol);
  return (*Locked<DevicePredicates>())[key] = kernel;
}

}  // namespace

bool launch_check(CheckInfo check, const KernelChoice& choose, abi::Index elements,
                  abi::Launch& launch, void* args) {
  return is_usable() && attempt([&] {
           Stream stream = current_stream(check.device);
           check.is_captured = is_capturing(stream);
           const auto cards = lock_cards();
           TORCH_CHECK(!check.is_captured || find_card(*cards, check.device) != nullptr,
                       "the first check on a GPU loads kernels, which cannot be done while a CUDA "
                       "graph is captured: run the step once before capturing it");
           Card& card = warm_card(*cards, check.device);
           Kernel kernel = choose(card.device, check.is_captured);
           launch = card.mailbox.register_check(std::move(check), stream);
           try {
             card.device.launch(kernel, stream, elements, args);
           } catch (const GpuFault&) {
             card.mailbox.withdraw(launch);
             throw;
           }
           gather(*cards, false);
         });
}

bool launch_condition(const CheckInfo& check, const Memory& condition) {
  abi::ConditionArgs args{};
  return describe_elements({&condition, 1}, condition.layout.sizes, args.shape, args.operands) &&
         launch_check(
             check, [](const Device& device, bool) { return device.check; }, args.shape.numel,
             args.launch, &args);
}

bool launch_predicate(const CheckInfo& check, const PredicateProgram& program,
                      std::span<const Memory> operands) {
  abi::PredicateArgs args{};
  const auto choose = [&](const Device& device, bool is_capturing) {
    return predicate_kernel(program, device, is_capturing);
  };
  return describe_predicate(operands, {check.shape.data(), check.shape.size()}, check.keywords,
                            args) &&
         launch_check(check, choose, args.shape.numel, args.launch, &args);
}

bool launch_finite_check(const at::Tensor& tensor, const Memory& memory) {
  abi::ConditionArgs args{};
  const Encoding& encoding = *memory.layout.encoding;
  args.scalars[0].integer = static_cast<abi::Index>(encoding.mask);
  args.scalars[1].integer = static_cast<abi::Index>(encoding.flip);
  args.scalars[2].integer = static_cast<abi::Index>(encoding.threshold);
  if (!describe_values(memory, args.shape, args.operands[0])) return false;
  CheckInfo check = describe_check({}, {&tensor, 1}, {args.shape.numel});
  check.demands_finite = true;
  return launch_check(
      std::move(check), [](const Device& device, bool) { return device.check_finite; },
      args.shape.numel, args.launch, &args);
}

}  // namespace torchblame::detail
