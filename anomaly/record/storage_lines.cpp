#include "anomaly/record/storage_lines.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include "anomaly/base/own_record.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/tensors/storage_map.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {
namespace {

struct PossibleCause {
  Trace line;
  Flaw flaw = Flaw::None;
};

struct PossibleCauses : StorageMap<PossibleCause> {};

void keep_cause(const c10::StorageImpl& storage, PossibleCause cause) {
  const WeakStorage weak = refer_to(&storage, &kStorageTraits);
  Locked<PossibleCauses>()->obtain(weak) = std::move(cause);
}

}  // namespace

void note_possible_cause(const c10::StorageImpl& storage, Flaw flaw) {
  keep_cause(storage, {Trace::capture(), flaw});
}

Trace possible_cause_of(const c10::StorageImpl& storage, Flaw flaw) {
  const StorageId id = id_of(&storage);
  const Locked<PossibleCauses> causes;
  const PossibleCause* found = causes->find(id);
  return found != nullptr && found->flaw == flaw ? found->line : Trace();
}

void carry_causes_over(const Call& call) {
  if (own_record() == nullptr) return;
  const auto each_storage = [](std::span<const Operand> tensors, auto visit) {
    for (const Operand& each : tensors) {
      for (const SparseIndices& part : sparse_indices_of(*each.tensor)) {
        if (const c10::StorageImpl* storage = plain_storage_of(part.indices)) visit(*storage);
      }
    }
  };
  std::vector<Trace> lines;
  each_storage(call.operands, [&](const c10::StorageImpl& storage) {
    lines.push_back(possible_cause_of(storage, Flaw::BadIndex));
  });
  if (lines.empty() || !lines[0] || std::ranges::count(lines, lines[0]) < std::ssize(lines)) return;
  each_storage(call.results, [&](const c10::StorageImpl& storage) {
    keep_cause(storage, {lines[0], Flaw::BadIndex});
  });
}

std::vector<SparseIndices> sparse_indices_of(const at::Tensor& tensor) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (impl->has_symbolic_sizes_strides()) return {};
  if (const auto* coo = dynamic_cast<const at::SparseTensorImpl*>(impl))
    return {{coo->indices(), coo->sizes().slice(0, coo->sparse_dim()).vec()}};
  const auto* rows = dynamic_cast<const at::SparseCsrTensorImpl*>(impl);
  if (rows == nullptr || rows->dim() != 2 ||
      (tensor.layout() != c10::kSparseCsr && tensor.layout() != c10::kSparseCsc))
    return {};
  return {{rows->plain_indices(), {rows->sizes()[tensor.layout() == c10::kSparseCsr ? 1 : 0]}},
          {rows->compressed_indices(), {rows->plain_indices().numel() + 1}}};
}

}  // namespace torchblame::detail
