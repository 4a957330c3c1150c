#include "bindings/cpython/storage_slots.h"

#include <torch/csrc/Storage.h>

#include "anomaly/record/storage_lines.h"
#include "anomaly/tensors/tensors.h"
#include "bindings/cpython/builtins.h"
#include "bindings/cpython/convert.h"

namespace torchblame::python {
namespace {

PyCFunction torchs_resize = nullptr;

PyObject* resize_storage(PyObject* self, PyObject* size) {
  const c10::StorageImpl* storage = THPStorage_Unpack(self).unsafeGetStorageImpl();
  const bool is_watched = storage != nullptr && storage->device_type() == c10::kCPU;
  const std::size_t before = is_watched ? detail::host_bytes_of(*storage) : 0;
  PyObject* result = torchs_resize(self, size);
  if (result != nullptr && is_watched && storage->nbytes() < before) {
    without_failing("the resizing of a storage",
                    [&] { detail::note_possible_cause(*storage, detail::Flaw::ShortStorage); });
  }
  return result;
}

void note_unchecked(const at::Tensor& tensor) {
  if (const c10::StorageImpl* storage = detail::plain_storage_of(tensor))
    detail::note_possible_cause(*storage, detail::Flaw::HoldsAddress);
  for (const detail::SparseIndices& part : detail::sparse_indices_of(tensor)) {
    if (const c10::StorageImpl* storage = detail::plain_storage_of(part.indices))
      detail::note_possible_cause(*storage, detail::Flaw::BadIndex);
  }
}

// These take the program's word for the memory or the indices of their result.
constexpr std::array kUncheckedMakers{"frombuffer",        "from_file",
                                      "sparse_coo_tensor", "sparse_csr_tensor",
                                      "sparse_csc_tensor", "sparse_compressed_tensor"};
std::array<PyCFunctionWithKeywords, kUncheckedMakers.size()> torchs_makers{};

template <std::size_t Which>
PyObject* make_unchecked(PyObject* self, PyObject* args, PyObject* kwargs) {
  PyObject* result = torchs_makers[Which](self, args, kwargs);
  if (result != nullptr && is_tensor(result))
    without_failing(kUncheckedMakers[Which], [&] { note_unchecked(to_tensor(result)); });
  return result;
}

}  // namespace

void wrap_storage_slots() {
  wrap_method("StorageBase", "resize_", METH_O, &resize_storage, torchs_resize);
  []<std::size_t... Which>(std::index_sequence<Which...>) {
    (wrap_builtin("torch", kUncheckedMakers[Which], METH_VARARGS | METH_KEYWORDS,
                  &make_unchecked<Which>, torchs_makers[Which]),
     ...);
  }(std::make_index_sequence<kUncheckedMakers.size()>());
}

}  // namespace torchblame::python
