#include "anomaly/observer/dispatch.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "anomaly/base/own_errors.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/nonfinite/deferred/rerun.h"
#include "anomaly/observer/observer.h"
#include "anomaly/observer/unboxed_dispatch.h"
#include "anomaly/observer/view_dispatch.h"
#include "anomaly/record/collective_calls.h"
#include "anomaly/record/second_run.h"
#include "exceptions/rules/torch_messages.h"

namespace torchblame::detail {
namespace {

using c10::DispatchKey;
using OpSlot = std::atomic<const OpInfo*>;

// Calls `visit(tensor, column)` for each tensor in an argument or a result.
template <class Visit>
void each_tensor(const c10::IValue& value, Visit visit, std::int32_t column = kNoColumn) {
  if (value.isTensor()) {
    visit(value.toTensor(), column);
  } else if (value.isList() && !value.isIntList()) {
    std::int32_t index = 0;
    for (const c10::IValue& element : value.toListRef()) each_tensor(element, visit, index++);
  }
}

void add_argument(Call& call, std::size_t argument, const c10::IValue& value) {
  if (value.isDouble()) {
    call.add(argument, value.toDouble());
  } else if (value.isInt()) {
    call.add(argument, static_cast<double>(value.toInt()));
  } else if (value.isBool()) {
    call.add(argument, value.toBool() ? 1.0 : 0.0);
  } else if (call.op.family == Family::Ctc && value.isIntList()) {
    call.add(argument, c10::IntArrayRef(value.toDimVector()));
  } else if (value.isGenerator()) {
    call.add(std::optional(value.toGenerator()));
  } else {
    each_tensor(value, [&](const at::Tensor& tensor, std::int32_t column) {
      call.add(argument, tensor, column);
    });
  }
}

void draw_in_second_run(SecondRun& second, const Call& call, const c10::OperatorHandle& handle,
                        c10::Stack& stack) {
  const c10::Device device = call.operands[0].tensor->device();
  if (!can_draw_from_generator(call.op, handle)) second.refuse(SecondRunEnd::Draws);
  c10::Stack own = torch::jit::pop(stack, call.op.arguments.size());
  call_drawing_from(second.generator_for(device), call.op, handle, own);
  std::ranges::move(own, std::back_inserter(stack));
}

class BoxedKernel final : public c10::OperatorKernel {
 public:
  explicit BoxedKernel(const OpSlot& op) : op_(op) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, c10::Stack* stack) {
    const OpInfo* op = op_.load(std::memory_order_acquire);
    ThreadState* thread = observing_thread();
    if (thread == nullptr || op == nullptr) {
      handle.redispatchBoxed(keys & kBelowObserver, stack);
      return;
    }
    // The op takes its arguments off the stack.
    const std::size_t base = stack->size() - op->arguments.size();
    const c10::SmallVector<c10::IValue, 8> arguments(
        stack->begin() + static_cast<std::ptrdiff_t>(base), stack->end());
    Call call(*op);
    for (std::size_t i = 0; i < arguments.size(); ++i) add_argument(call, i, arguments[i]);
    Observation observation(call, *thread);
    try {
      if (thread->second_run != nullptr && op->is_seeded && draws(call)) [[unlikely]] {
        draw_in_second_run(*thread->second_run, call, handle, *stack);
      } else {
        handle.redispatchBoxed(keys & kBelowObserver, stack);
      }
    } catch (const std::exception& error) {
      observation.fail(error);
      throw;
    }
    for (std::size_t i = base; i < stack->size(); ++i) {
      each_tensor((*stack)[i], [&](const at::Tensor& tensor, std::int32_t column) {
        call.add_result(tensor, column);
      });
    }
    if (!observation.needs_arguments()) return observation.finish();
    Arguments plain;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      // Only torch's own ops are ever run again.
      if (!op->custom || arguments[i].isScalar()) plain.add(i, arguments[i]);
    }
    observation.finish(plain);
  }

 private:
  const OpSlot& op_;
};

// The ranks' calls pair up by their numbers, so each is recorded whether it is observed or not.
class CollectiveKernel final : public c10::OperatorKernel {
 public:
  CollectiveKernel(const OpSlot& op, Collective collective)
      : observed_(op), collective_(collective) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, c10::Stack* stack) {
    bool is_recorded = false;
    try {
      is_recorded = collective_.record(std::span(*stack).last(handle.schema().arguments().size()));
    } catch (const std::exception& error) {
      count_own_error(handle.schema().name(), error.what());
    }
    try {
      observed_(handle, keys, stack);
    } catch (const std::exception& error) {
      if (is_recorded && wait_end_in(error.what()) == WaitEnd::NotYet) forget_latest_call();
      throw;
    }
  }

 private:
  BoxedKernel observed_;
  Collective collective_;
};

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool is_worth_observing(const c10::OperatorHandle& handle) {
  const c10::FunctionSchema& schema = handle.schema();
  const OpRow& row = row_of(schema.name());
  if (row.special == Special::Collective) return true;
  const bool writes = std::ranges::any_of(schema.arguments(), is_written);
  if (row.watch != Watch::BySchema)
    return row.watch == (writes ? Watch::InPlace : Watch::OutOfPlace);
  if (handle.hasTag(at::Tag::inplace_view) || schema.is_vararg() || schema.is_varret())
    return false;
  const auto is_tensor = [](const c10::Argument& each) { return holds_tensors(each.type()); };
  const auto is_new_tensor = [&](const c10::Argument& each) {
    return is_tensor(each) && each.alias_info() == nullptr;
  };
  if (std::ranges::none_of(schema.arguments(), is_tensor) ||
      (!writes && std::ranges::none_of(schema.returns(), is_new_tensor))) {
    return false;
  }
  // A purely composite op is seen through its parts.
  return !handle.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) ||
         handle.hasKernelForDispatchKey(DispatchKey::CPU) ||
         handle.hasKernelForDispatchKey(DispatchKey::CUDA) ||
         handle.hasKernelForDispatchKey(DispatchKey::XPU) ||
         handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd);
}

OpInfo describe(const c10::OperatorHandle& handle) {
  std::vector<ArgumentInfo> arguments;
  for (const c10::Argument& argument : handle.schema().arguments()) {
    const Access written = argument.kwarg_only() ? Access::Overwrite : Access::Update;
    arguments.push_back({argument.name(), is_written(argument) ? written : Access::Read});
  }
  OpInfo op =
      describe_op(handle.schema().name(), std::move(arguments), handle.hasTag(at::Tag::pointwise),
                  handle.hasTag(at::Tag::nondeterministic_seeded));
  op.overload = handle.schema().overload_name();
  return op;
}

// Ops that have been defined and not looked at, and the slots that our kernels read.
struct Definitions {
  std::vector<c10::OperatorName> fresh;
  std::unordered_map<c10::OperatorName, OpSlot> slots;
};

// The dispatcher holds its lock while it calls this, so the kernels are registered later.
class Listener final : public c10::OpRegistrationListener {
 public:
  void onOperatorRegistered(const c10::OperatorHandle& handle) override {
    Locked<Definitions>()->fresh.push_back(handle.operator_name());
    run_after_next_op(register_kernels);
  }

  // An op of the same name may come back with another schema.
  void onOperatorDeregistered(const c10::OperatorHandle& handle) override {
    const Locked<Definitions> definitions;
    const auto slot = definitions->slots.find(handle.operator_name());
    if (slot != definitions->slots.end()) slot->second = nullptr;
  }
};

struct Registrations {
  std::deque<OpInfo> ops;
  std::vector<c10::RegistrationHandleRAII> handles;

  void add(const c10::OperatorName& name) {
    auto& dispatcher = c10::Dispatcher::singleton();
    const auto handle = dispatcher.findSchema(name);
    if (!handle) return;
    const bool is_observed = is_recorded_view(name) || is_worth_observing(*handle);
    const std::optional<Collective> collective = Collective::of(handle->schema());
    if (!is_observed && !collective) return;
    const bool is_ours = Locked<Definitions>()->slots.contains(name);
    if (!is_ours && handle->hasKernelForDispatchKey(DispatchKey::BackendSelect)) return;
    const OpInfo& op = ops.emplace_back(describe(*handle));
    OpSlot& slot = Locked<Definitions>()->slots[name];
    slot = is_observed ? &op : nullptr;
    if (is_ours) return;
    auto kernel = is_recorded_view(name) ? view_kernel(name, op) : unboxed_kernel(name, op);
    if (collective)
      kernel = c10::KernelFunction::makeFromBoxedFunctor(
          std::make_unique<CollectiveKernel>(slot, *collective));
    if (!kernel)
      kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(slot));
    handles.push_back(dispatcher.registerImpl(name, DispatchKey::BackendSelect, std::move(*kernel),
                                              std::nullopt, nullptr, "torchblame"));
  }
};

}  // namespace

void register_kernels() {
  const Locked<Registrations> registrations;
  if (registrations->handles.empty()) {  // The listener is told of the existing ops at once.
    registrations->handles.push_back(
        c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>()));
  }
  const auto names = std::exchange(Locked<Definitions>()->fresh, {});
  for (const c10::OperatorName& name : names) registrations->add(name);
}

}  // namespace torchblame::detail
