#include "anomaly/nonfinite/inspect.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "anomaly/nonfinite/call_probe.h"
#include "anomaly/nonfinite/deferred/journal.h"
#include "anomaly/nonfinite/deferred/scans.h"
#include "anomaly/nonfinite/torch_scan.h"

namespace torchblame::detail {
namespace {

bool has_unreachable_values(const at::Tensor& tensor) {
  return tensor.is_mkldnn() || tensor.is_nested();
}

}  // namespace

const BadTensor* Inspection::worst(std::size_t first, std::size_t last) const {
  const BadTensor* winner = nullptr;
  for (const BadTensor& bad : bad) {
    if (bad.index < first || bad.index >= last) continue;
    if (winner == nullptr || is_likelier(*bad.origins.best(), *winner->origins.best())) {
      winner = &bad;
    }
  }
  return winner;
}

const OpInfo& backward_reader() {
  static const OpInfo& op = pseudo_op("backward");
  return op;
}

PendingInspection::PendingInspection(std::span<const at::Tensor> tensors, const OpInfo& reader,
                                     Purpose purpose)
    : reader_(reader) {
  inspection_.scalars.resize(tensors.size());
  std::vector<at::Tensor> journaled;
  std::vector<at::Tensor> elsewhere;
  std::vector<std::size_t> indices_elsewhere;
  const auto look_at = [&](std::size_t index, const at::Tensor& part, const Memory& memory) {
    if (!memory.is_floating()) return;
    if (memory.on_cpu() && !is_cpu_journaled()) {
      note(index, part, memory.impl->numel(), scan_on_cpu(memory), {});
    } else if (!memory.on_cpu() && accelerator().is_capturing(part.device())) {
      return;
    } else if (memory.on_cpu() || accelerator().can_scan(part.device())) {
      journaled.push_back(part);
      in_journal_.emplace_back(index, memory);
      has_tickets_ |= !memory.on_cpu();
    } else {
      elsewhere.push_back(part);
      indices_elsewhere.push_back(index);
    }
  };
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (const auto memory = memory_of(tensors[index])) {
      look_at(index, tensors[index], *memory);
      continue;
    }
    for (const at::Tensor& part : unwrapped(tensors[index])) {
      if (const auto memory = memory_of(part)) {
        look_at(index, part, *memory);
      } else if (has_unreachable_values(part)) {
        ++inspection_.unreadable;
      }
    }
  }
  if (!journaled.empty()) answers_ = start_reading(journaled, reader, purpose);
  scan_elsewhere(elsewhere, indices_elsewhere);
}

void PendingInspection::note(std::size_t index, const at::Tensor& part, std::int64_t size,
                             const Scanned& found, Origins origins) {
  if (size == 1) inspection_.scalars[index] = found.first_value;
  if (found.kinds == 0) return;
  if (origins.kinds() == 0) origins = origins_of(part, found.kinds, reader_);
  if (origins.kinds() != 0)
    inspection_.bad.push_back({index, part, found.kinds, std::move(origins)});
}

void PendingInspection::scan_elsewhere(std::span<const at::Tensor> parts,
                                       std::span<const std::size_t> indices) {
  if (parts.empty()) return;
  const std::vector<Scanned> found = scan_with_torch(parts);
  for (std::size_t i = 0; i < parts.size(); ++i)
    note(indices[i], parts[i], parts[i].numel(), found[i], {});
}

Inspection PendingInspection::finish() {
  if (!answers_) return std::move(inspection_);
  if (!answers_->are_in) settle_journal();
  std::vector<at::Tensor> unanswered;
  std::vector<std::size_t> indices;
  for (std::size_t i = 0; i < in_journal_.size(); ++i) {
    const auto& [index, view] = in_journal_[i];
    const auto& answer = answers_->each[i];
    at::Tensor part = answer && answer->found.kinds == 0 ? at::Tensor() : view.lock();
    if (answer) {
      note(index, part, view.numel(), answer->found, answer->origins);
    } else if (memory_of(part)) {
      unanswered.push_back(std::move(part));
      indices.push_back(index);
    }
  }
  // If the context has died, torch raises its own error here.
  scan_elsewhere(unanswered, indices);
  return std::move(inspection_);
}

std::vector<LivingValue> living_values(bool may_wait) {
  if (may_wait) end_journal();
  return marked_values();
}

std::vector<OriginPtr> living_nans(bool may_wait) {
  std::vector<OriginPtr> origins;
  std::unordered_set<const Origin*> seen;
  for (const LivingValue& value : living_values(may_wait)) {
    const Origin& blamed = value.origin->blamed();
    if (value.kind == kNaN && blamed.how == HowBorn::Computed && is_of_this_run(blamed) &&
        seen.insert(&blamed).second) {
      origins.push_back(value.origin);
    }
  }
  std::ranges::sort(origins, [](const auto& a, const auto& b) { return is_likelier(*a, *b); });
  return origins;
}

}  // namespace torchblame::detail
