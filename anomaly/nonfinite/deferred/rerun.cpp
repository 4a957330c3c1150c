#include "anomaly/nonfinite/deferred/rerun.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_fused_dropout.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <mutex>

#include "anomaly/base/thread_state.h"
#include "anomaly/ops/indices.h"
#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

// torch's own clone would lie on the program's heap for as long as the journal lasts.
struct RecordedGenerator final : at::CPUGeneratorImpl, InRecordMemory {
  explicit RecordedGenerator(at::CPUGeneratorImpl& original) {
    set_engine(original.engine());
    set_next_float_normal_sample(original.next_float_normal_sample());
    set_next_double_normal_sample(original.next_double_normal_sample());
  }
};

bool has_argument(const c10::FunctionSchema& schema, std::string_view name) {
  return std::ranges::any_of(schema.arguments(),
                             [&](const c10::Argument& each) { return each.name() == name; });
}

// The overload that takes the same arguments and a generator, as `randn_like` has one.
std::optional<c10::OperatorHandle> with_generator(const c10::OperatorHandle& plain) {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto& own = plain.schema().arguments();
  for (const char* overload : {"generator", "low_generator_dtype", "Tensor_generator"}) {
    const auto other = dispatcher.findSchema({plain.schema().name(), overload});
    if (!other) continue;
    std::vector<c10::Argument> arguments = other->schema().arguments();
    std::erase_if(arguments, [](const c10::Argument& each) { return each.name() == "generator"; });
    if (arguments == own) return other;
  }
  return std::nullopt;
}

// These are the steps of torch's own dropout, which takes no generator.
c10::Stack drop_out(const c10::Stack& arguments, const at::Generator& generator) {
  const at::Tensor& input = arguments.at(0).toTensor();
  const double kept = 1 - arguments.at(1).toDouble();
  if (input.is_cuda()) {
    TORCH_CHECK(kept > 0);
    const auto [result, mask] = at::_fused_dropout(input, kept, generator);
    return {result, mask.to(c10::kBool)};
  }
  const at::Tensor mask =
      at::empty(input.sizes(), input.options().dtype(c10::kBool)).bernoulli_(kept, generator);
  return {input.mul(mask).mul_(kept == 0 ? 0 : 1 / kept), mask};
}

bool are_probabilities(const at::Tensor& tensor) {
  return tensor.ge(0).logical_and_(tensor.le(1)).all().item<bool>();
}

void add_new_tensors(const c10::IValue& value, std::vector<at::Tensor>& results) {
  if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) add_new_tensors(element, results);
  } else if (value.isTensor() && value.toTensor().defined() &&
             std::ranges::none_of(
                 results, [&](const at::Tensor& each) { return each.is_same(value.toTensor()); })) {
    results.push_back(value.toTensor());
  }
}

}  // namespace

struct Unnoticed::Guards {
  class Silence final : public c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  };

  Nested unobserved{thread_state().unobserved_depth};
  c10::InferenceMode no_versions;  // Our views of the storages count none.
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  at::DisableRecordFunctionGuard unprofiled;
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard silenced{&silence};
};

Unnoticed::Unnoticed() : guards_(std::make_unique<Guards>()) {}
Unnoticed::~Unnoticed() = default;

at::Generator copy_of(at::Generator generator) {
  const std::lock_guard lock(generator.mutex());
  auto* on_cpu = dynamic_cast<at::CPUGeneratorImpl*>(generator.unsafeGetGeneratorImpl());
  return on_cpu == nullptr ? generator.clone() : at::make_generator<RecordedGenerator>(*on_cpu);
}

bool draws(const Call& call) {
  const auto is_zero = [&](const char* name) { return call.number(name) == 0.0; };
  return !is_zero("dropout_p") && !is_zero("dropout") && !is_zero("train") &&
         !call.operands.empty() && !call.operands[0].tensor->is_meta();
}

bool can_draw_from_generator(const OpInfo& op, const c10::OperatorHandle& plain) {
  return op.is(Math::Dropout) || has_argument(plain.schema(), "generator") || with_generator(plain);
}

void call_drawing_from(const at::Generator& generator, const OpInfo& op,
                       const c10::OperatorHandle& plain, c10::Stack& stack) {
  if (op.is(Math::Dropout)) {
    stack = drop_out(stack, generator);
    return;
  }
  const bool takes_one = has_argument(plain.schema(), "generator");
  const c10::OperatorHandle handle = takes_one ? plain : with_generator(plain).value();
  const int position = handle.schema().argumentIndexWithName("generator").value();
  if (!takes_one) stack.emplace(stack.begin() + position);
  stack.at(static_cast<std::size_t>(position)) = generator;
  handle.callBoxed(stack);
}

bool would_device_accept(const Call& call) {
  if (call.op.takes_indices()) {
    return std::ranges::none_of(index_rules(call), [](IndexRule rule) {
      const at::Tensor on_host = rule.indices->cpu();
      rule.indices = &on_host;
      return find_bad_index(rule).has_value();
    });
  }
  return !call.op.has(kAssertsFinite) ||
         (call.op.is(Family::Loss) && are_probabilities(*call.operands[0].tensor) &&
          are_probabilities(*call.operands[1].tensor));
}

std::optional<at::Generator> copy_generator(const Call& call) {
  if (!draws(call)) return std::nullopt;
  if (call.generator != nullptr)
    return copy_of(
        at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(call.generator)));
  return copy_of(at::globalContext().defaultGenerator(call.operands[0].tensor->device()));
}

bool can_run_again(const Entry& entry) {
  if (entry.compiled) return true;
  const OpInfo& op = *entry.op;
  // The recurrent layers of cuDNN and MIOpen write to these, and do not declare it.
  const auto is_secretly_written = [&](const Use& use) {
    return !use.is_result &&
           is_one_of(op.arguments[use.argument].name, {"dropout_state", "reserve"});
  };
  return entry.purpose == Purpose::Op && !op.custom && !op.is_pseudo &&
         op.special != Special::Collective && std::ranges::all_of(entry.uses, &Use::is_plain) &&
         std::ranges::none_of(entry.uses, is_secretly_written);
}

std::vector<at::Tensor> run_again(Entry& entry, std::span<const at::Tensor> operands) {
  const c10::OperatorHandle handle = c10::Dispatcher::singleton().findSchemaOrThrow(
      entry.op->name.c_str(), entry.op->overload.c_str());
  const std::vector<c10::Argument>& schema = handle.schema().arguments();
  c10::Stack stack = entry.boxed_arguments();
  for (std::size_t i = 0; i < schema.size(); ++i) {
    const c10::TypePtr& type = schema[i].type();
    if (type->kind() == c10::TypeKind::TensorType) {
      stack.at(i) = at::Tensor();
    } else if (type->kind() == c10::TypeKind::ListType && stack.at(i).isInt()) {
      c10::impl::GenericList list(type->containedType(0));
      list.resize(static_cast<std::size_t>(stack[i].toInt()));
      stack[i] = list;
    } else if (schema[i].name() == "non_blocking") {
      stack.at(i) = false;
    }
  }
  std::vector<at::Tensor> results;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const Use& use = entry.uses[i];
    if (use.column == kNoColumn) {
      stack.at(use.argument) = operands[i];
    } else {
      stack.at(use.argument).toList().set(static_cast<std::size_t>(use.column), operands[i]);
    }
    if (use.access != Access::Read) results.push_back(operands[i]);
  }
  if (entry.generator) {
    call_drawing_from(entry.generator->clone(), *entry.op, handle, stack);
  } else {
    handle.callBoxed(stack);
  }
  for (const c10::IValue& value : stack) add_new_tensors(value, results);
  TORCH_CHECK(results.size() == entry.results().size());
  return results;
}

}  // namespace torchblame::detail
