#include "anomaly/nonfinite/deferred/rerun.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <mutex>

#include "anomaly/base/thread_state.h"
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

at::Generator copy_of(at::Generator generator) {
  const std::lock_guard lock(generator.mutex());
  auto* on_cpu = dynamic_cast<at::CPUGeneratorImpl*>(generator.unsafeGetGeneratorImpl());
  return on_cpu == nullptr ? generator.clone() : at::make_generator<RecordedGenerator>(*on_cpu);
}

void set_state(at::Generator generator, const at::Generator& from) {
  const at::Tensor state = from.get_state();
  const std::lock_guard lock(generator.mutex());
  generator.set_state(state);
}

// This is for an op that takes no generator, such as dropout.
template <class Work>
void drawing_from(const at::Generator& recorded, Work work) {
  const at::Generator& programs = at::globalContext().defaultGenerator(recorded.device());
  const at::Generator before = copy_of(programs);
  set_state(programs, recorded);
  const auto restore = c10::make_scope_exit([&] { set_state(programs, before); });
  work();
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

std::optional<at::Generator> copy_generator(const Call& call) {
  if (call.number("dropout_p") == 0.0 || call.operands.empty()) return std::nullopt;
  if (call.generator != nullptr)
    return copy_of(
        at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(call.generator)));
  return copy_of(at::globalContext().defaultGenerator(call.operands[0].tensor->device()));
}

bool can_run_again(const Entry& entry) {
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
  std::optional<at::Generator> generator = entry.generator;
  for (std::size_t i = 0; i < schema.size(); ++i) {
    const c10::TypePtr& type = schema[i].type();
    if (type->kind() == c10::TypeKind::TensorType) {
      stack.at(i) = at::Tensor();
    } else if (type->kind() == c10::TypeKind::ListType && stack.at(i).isInt()) {
      c10::impl::GenericList list(type->containedType(0));
      list.resize(static_cast<std::size_t>(stack[i].toInt()));
      stack[i] = list;
    } else if (schema[i].name() == "generator" && generator) {
      stack.at(i) = std::exchange(generator, std::nullopt)->clone();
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
  if (generator) {
    drawing_from(*generator, [&] { handle.callBoxed(stack); });
  } else {
    handle.callBoxed(stack);
  }
  for (const c10::IValue& value : stack) add_new_tensors(value, results);
  TORCH_CHECK(results.size() == entry.results().size());
  return results;
}

}  // namespace torchblame::detail
