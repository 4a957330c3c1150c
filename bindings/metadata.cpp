#include "bindings/metadata.h"

#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_anomaly_mode.h>

#include <array>
#include <vector>

#include "anomaly/autograd/node_trace.h"
#include "bindings/interpreter.h"
#include "exceptions/shared_state.h"

namespace torchblame::python {
namespace {

using torch::autograd::AnomalyMetadata;
using torch::autograd::PyAnomalyMetadata;

// A raw pointer up to torch 2.14; from 2.15 a pointer and its interpreter.
static_assert(sizeof(PyAnomalyMetadata) > sizeof(AnomalyMetadata) &&
                  sizeof(PyAnomalyMetadata) <= sizeof(AnomalyMetadata) + sizeof(detail::NodeSlots),
              "this torch is too new for torchblame: PyAnomalyMetadata has changed");

constexpr std::size_t kBatch = 256;
constexpr std::size_t kMaxSpare = 32768;

// Nodes are made and freed without the GIL, and nearly all their dictionaries stay empty. Those
// are used again, so that the GIL is seldom needed.
struct SpareDicts {
  std::vector<PyObject*> empty;
};

void* interpreter = nullptr;
PyObject* last_resort = nullptr;  // For when no new dictionary can be had.

// Makes a batch, and returns one of it.
[[gnu::noinline, gnu::cold]] PyObject* restock() {
  const Gil gil;
  if (!gil) return last_resort;
  const py::error_scope pending;
  std::vector<PyObject*> fresh;
  for (std::size_t i = 0; i < kBatch; ++i) {
    if (PyObject* dict = PyDict_New()) fresh.push_back(dict);
  }
  if (fresh.empty()) return last_resort;
  const detail::Locked<SpareDicts> spare;
  spare->empty.insert(spare->empty.end(), fresh.begin() + 1, fresh.end());
  return fresh.front();
}

PyObject* take_dict() {
  if (const detail::Locked<SpareDicts> spare; !spare->empty.empty()) {
    PyObject* dict = spare->empty.back();
    spare->empty.pop_back();
    return dict;
  }
  return restock();
}

// Also frees a batch of spare ones if there are too many, now that the GIL is held anyway.
[[gnu::noinline, gnu::cold]] void release(PyObject* dict) {
  std::vector<PyObject*> surplus{dict};
  if (const detail::Locked<SpareDicts> spare; spare->empty.size() >= kMaxSpare) {
    surplus.insert(surplus.end(), spare->empty.end() - kBatch, spare->empty.end());
    spare->empty.resize(spare->empty.size() - kBatch);
  }
  if (const Gil gil; gil) {
    for (PyObject* each : surplus) Py_DECREF(each);
  }
}

}  // namespace

void verify_metadata_layout() {
  interpreter = getPyInterpreter();
  last_resort = py::dict().release().ptr();
  detail::NodeTrace ours;
  const char* base = reinterpret_cast<const char*>(static_cast<AnomalyMetadata*>(&ours));
  auto* as_torch_sees_it =
      reinterpret_cast<PyAnomalyMetadata*>(static_cast<AnomalyMetadata*>(&ours));
  if (reinterpret_cast<const char*>(&ours.slots) != base + sizeof(AnomalyMetadata) ||
      as_torch_sees_it->dict() != ours.slots[0]) {
    throw py::import_error("this torch is too new for torchblame: PyAnomalyMetadata has changed");
  }
}

void attach_dict(detail::NodeSlots& slots) {
  slots = {take_dict(), interpreter};
}

void detach_dict(detail::NodeSlots& slots) {
  auto* dict = static_cast<PyObject*>(slots[0]);
  if (dict == nullptr || dict == last_resort || is_shut_down()) return;
  // If ours is the only reference, no other thread can be touching the dictionary.
  if (Py_REFCNT(dict) == 1 && PyDict_GET_SIZE(dict) == 0) {
    const detail::Locked<SpareDicts> spare;
    if (spare->empty.size() < kMaxSpare) return spare->empty.push_back(dict);
  }
  release(dict);
}

}  // namespace torchblame::python
