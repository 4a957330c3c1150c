#include "cuda_assert/checks/predicate.h"

#include <ATen/ExpandUtils.h>
#include <ATen/native/TypeProperties.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <utility>

#include "anomaly/alarms/queued.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/ops/accelerator.h"
#include "cuda_assert/checks/check.h"
#include "cuda_assert/driver/compile.h"
#include "cuda_assert/kernels/elements.h"
#include "cuda_assert/kernels/kernel_sources.h"

namespace torchblame::detail {
namespace {

constexpr std::array kScalarTypes{"a bool", "an int", "a float"};

using HostFunction = void (*)(const abi::PredicateArgs*, abi::Record*);

struct HostPredicates
    : std::map<std::pair<std::uint64_t, std::vector<c10::ScalarType>>, HostFunction> {};

std::atomic<std::uint64_t> last_predicate_id{0};

std::vector<Keyword> with_defaults(const PredicateSource& source, std::span<const Keyword> given) {
  std::vector<Keyword> keywords = source.defaults();
  for (const auto& [name, value] : given) {
    const auto declared = std::ranges::find(keywords, name, &Keyword::first);
    TORCH_CHECK_TYPE(declared != keywords.end(), source.name(), " has no keyword '", name,
                     "': declare it with a default, as in predicate(source, ", name, "=...)");
    TORCH_CHECK_TYPE(value.index() <= declared->second.index(), "keyword '", name, "' of ",
                     source.name(), " must be ", kScalarTypes.at(declared->second.index()),
                     " like its default, got ", kScalarTypes.at(value.index()));
    std::visit(
        [](auto& into, auto from) { into = static_cast<std::decay_t<decltype(into)>>(from); },
        declared->second, value);
  }
  return keywords;
}

// A number on the CPU may join tensors on any device, as in torch's own ops.
c10::Device common_device(std::span<const at::Tensor> tensors) {
  const auto is_number = [](const at::Tensor& each) { return each.is_cpu() && each.dim() == 0; };
  const auto first = std::ranges::find_if_not(tensors, is_number);
  if (first == tensors.end()) return c10::kCPU;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_VALUE(is_number(tensor) || tensor.device() == first->device(),
                      "a predicate's tensors must be on one device, got ", first->device(), " and ",
                      tensor.device());
  }
  return first->device();
}

// The result is empty unless every tensor is strided and has values.
std::vector<Memory> memories_of(std::span<const at::Tensor> tensors) {
  std::vector<Memory> memories;
  for (const at::Tensor& tensor : tensors) {
    const auto memory = memory_of(tensor);
    if (!memory || memory->impl != tensor.unsafeGetTensorImpl()) return {};
    memories.push_back(*memory);
  }
  return memories;
}

HostFunction host_function(const PredicateProgram& program) {
  const std::pair key(program.id, program.types);
  if (const Locked<HostPredicates> known; known->contains(key)) return known->at(key);
  const auto function =
      reinterpret_cast<HostFunction>(compile_for_host(program.source(), kPredicateSymbol));
  return (*Locked<HostPredicates>())[key] = function;
}

CheckFailure run_on_host(const PredicateProgram& program, std::span<const at::Tensor> tensors,
                         c10::IntArrayRef shape, std::span<const Keyword> keywords) {
  abi::PredicateArgs args{};
  const auto describe = [&](std::span<const at::Tensor> operands) {
    const std::vector<Memory> memories = memories_of(operands);
    return !memories.empty() && describe_predicate(memories, shape, keywords, args);
  };
  std::vector<at::Tensor> copies;
  if (!tensors[0].is_cpu() || !describe(tensors)) {
    for (const at::Tensor& tensor : tensors) {
      copies.push_back(plain_cpu_copy(plain_cpu_copy(tensor).expand(shape)));
    }
    if (!describe(copies)) return {};  // Fake tensors have no values.
  }
  abi::Record record{};
  host_function(program)(&args, &record);
  CheckFailure failure{record.count, static_cast<std::int64_t>(record.first)};
  std::ranges::copy(record.values, failure.values.begin());
  return failure;
}

}  // namespace

Predicate::Predicate(std::string source, std::vector<Keyword> defaults)
    : source_(std::move(source), std::move(defaults)), id_(++last_predicate_id) {}

void Predicate::operator()(std::span<const at::Tensor> tensors, std::span<const Keyword> keywords,
                           const CheckRequest& request) const {
  TORCH_CHECK_TYPE(!tensors.empty() && tensors.size() <= abi::kMaxOperands,
                   "a predicate takes 1 to 8 tensors, got ", tensors.size());
  TORCH_CHECK_TYPE(tensors.size() >= source_.required_tensors() &&
                       tensors.size() <= source_.tensor_names().size(),
                   source_.name(), " takes ", source_.required_tensors(), " tensors, got ",
                   tensors.size(),
                   "; a parameter is a keyword only if it was declared with a default");
  const std::vector<Keyword> scalars = with_defaults(source_, keywords);
  const c10::Device device = common_device(tensors);
  c10::DimVector shape;
  std::vector<at::Tensor> operands;
  for (const at::Tensor& tensor : tensors) {
    at::Tensor operand =
        tensor.is_nested() || memory_of(tensor) ? tensor : unwrapped(tensor).front();
    if (operand.is_nested()) operand = plain_cpu_copy(operand);
    if (operand.is_neg()) operand = operand.resolve_neg();
    if (c10::isFloat8Type(operand.scalar_type())) operand = operand.to(c10::kFloat);
    if (operand.device() != device && operand.dim() == 0) operand = operand.to(device, true);
    shape = at::infer_size_dimvector(shape, operand.sizes());
    operands.push_back(std::move(operand));
  }
  try {
    if (c10::multiply_integers(shape) > 0 && !device.is_meta()) {
      run(operands, shape, scalars, request);
    }
  } catch (const CompileError& error) {
    TORCH_CHECK_VALUE(false, "the predicate ", source_.name(), " does not compile:\n", error.what(),
                      "\n", source_.listing());
  }
  deliver_queued(false);
}

void Predicate::run(std::span<const at::Tensor> tensors, c10::IntArrayRef shape,
                    const std::vector<Keyword>& keywords, const CheckRequest& request) const {
  const auto describe = [&] {
    CheckInfo check = describe_check(request, tensors, shape);
    if (check.message.empty()) check.message = source_.name();
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      check.operands.push_back({source_.tensor_names()[i], tensors[i].scalar_type()});
    }
    check.keywords = keywords;
    return check;
  };
  const PredicateProgram program = program_for(tensors);
  if (tensors[0].is_cuda()) {
    const std::vector<Memory> memories = memories_of(tensors);
    if (!memories.empty() && accelerator().enqueue_predicate(describe(), program, memories)) return;
  }
  const CheckFailure failure = run_on_host(program, tensors, shape, keywords);
  if (failure.count == 0) return;
  CheckInfo check = describe();
  check.device = c10::kCPU;
  deliver_now(check, failure);
}

PredicateProgram Predicate::program_for(std::span<const at::Tensor> tensors) const {
  std::vector<c10::ScalarType> types;
  at::native::ResultTypeState promotion;
  for (const at::Tensor& tensor : tensors) {
    types.push_back(tensor.scalar_type());
    promotion = at::native::update_result_type_state(tensor, promotion);
  }
  types.push_back(at::native::result_type(promotion));
  return {id_, types, [this, types] {
            return source_.program(std::span(types).first(types.size() - 1), types.back());
          }};
}

}  // namespace torchblame::detail
