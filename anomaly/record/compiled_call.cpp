#include "anomaly/record/compiled_call.h"

#include <ATen/ops/empty.h>
#include <sys/resource.h>

#include <utility>

#include "anomaly/base/shared_state.h"
#include "anomaly/record/tensor_writer.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {
namespace {

std::atomic<std::size_t> held_bytes{0};

struct HoldingBudget : RecordBudget {};

bool is_within_budget(std::size_t bytes) {
  return !Locked<HoldingBudget>()->is_spent_by(held_bytes + bytes);
}

}  // namespace

HeldStorage HeldStorage::within_budget(const c10::Storage& storage) {
  HeldStorage held;
  if (!is_within_budget(storage.nbytes())) return held;
  held.storage_ = storage;
  held_bytes += held.bytes_ = storage.nbytes();
  return held;
}

HeldStorage& HeldStorage::operator=(HeldStorage&& other) noexcept {
  std::swap(storage_, other.storage_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

HeldStorage::~HeldStorage() {
  if (storage_) held_bytes -= bytes_;
}

bool has_room_to_hold(std::size_t bytes, std::size_t growth) {
  if (is_within_budget(bytes)) return true;
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const std::int64_t excess =
      process_size().resident + static_cast<std::int64_t>(growth) - (usage.ru_maxrss * 1024);
  return excess <= 0 || is_within_budget(static_cast<std::size_t>(excess));
}

KeptInput::KeptInput(const at::Tensor& tensor, std::size_t position)
    : view(weak_view_of(tensor)),
      position(position),
      is_parameter(detail::is_parameter(base_of(tensor)) || detail::is_parameter(tensor)),
      is_shared(may_be_shared(*storage_of(tensor))) {}

void KeptInput::follow_writes(const at::Tensor& tensor) {
  versions = tensor.unsafeGetTensorImpl()->version_counter();
  if (versions.enabled()) version = versions.current_version();
}

// FSDP frees the memory of a storage that lives on.
at::Tensor KeptInput::values() const {
  if (before.defined()) return before;
  if (view.numel() == 0)
    return at::empty(view.sizes(), at::TensorOptions(view.type()).device(view.device()));
  at::Tensor tensor = view.lock();
  return memory_of(tensor) ? tensor : at::Tensor();
}

bool KeptInput::has_been_written() const {
  return versions.enabled() && versions.current_version() != version;
}

std::vector<const KeptInput*> CompiledCall::operands() const {
  std::vector<const KeptInput*> all =
      forward ? forward->operands() : std::vector<const KeptInput*>();
  for (const KeptInput& input : inputs) all.push_back(&input);
  return all;
}

InputUse CompiledCall::use_of(std::size_t operand) const {
  const auto& read = of_forward().inputs;
  return operand < read.size() ? graph->uses[read[operand].position] : InputUse::Read;
}

}  // namespace torchblame::detail
