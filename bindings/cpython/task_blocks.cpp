#include "bindings/cpython/task_blocks.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "anomaly/base/per_thread.h"

namespace torchblame::python {
namespace {

using detail::Blocks;
using Shared = std::shared_ptr<const Blocks>;

constexpr const char* kCapsuleName = "torchblame.blocks";

PyObject* blocks_variable = nullptr;

// A thread state counts each switch of its context, and so does greenlet.
using ContextVersion = std::pair<std::uint64_t, std::uint64_t>;

struct TaskBlocks {
  ContextVersion version;
  Shared blocks;
};

// Nodes are made without the GIL, which `PyContextVar_Get` needs. A context keeps its variables in
// an immutable tree that only its own thread can replace, so that thread may walk the tree instead.
int search(PyObject* object, void* found) {
  const PyTypeObject* type = Py_TYPE(object);
  if (PyCapsule_IsValid(object, kCapsuleName) != 0) {
    *static_cast<Shared*>(found) =
        *static_cast<Shared*>(PyCapsule_GetPointer(object, kCapsuleName));
    return 1;
  }
  const bool is_part_of_tree =
      (type->tp_flags & Py_TPFLAGS_HEAPTYPE) == 0 && std::strncmp(type->tp_name, "hamt", 4) == 0;
  return is_part_of_tree ? type->tp_traverse(object, search, found) : 0;
}

}  // namespace

void use_task_blocks() {
  blocks_variable = PyContextVar_New(kCapsuleName, nullptr);
  if (blocks_variable == nullptr) throw py::error_already_set();
  detail::set_task_blocks(task_blocks);
}

const Blocks* task_blocks() {
  const PyThreadState* thread = is_shut_down() ? nullptr : PyGILState_GetThisThreadState();
  if (thread == nullptr || thread->context == nullptr) return nullptr;
  auto& cached = detail::per_thread<TaskBlocks>();
  if (const ContextVersion now{thread->id, thread->context_ver}; cached.version != now) {
    cached = {now, nullptr};
    Py_TYPE(thread->context)->tp_traverse(thread->context, search, &cached.blocks);
  }
  return cached.blocks.get();
}

void add_task_block(const std::shared_ptr<detail::Block>& block) {
  auto blocks = std::make_shared<Blocks>();
  if (const Blocks* outer = task_blocks()) {
    std::ranges::copy_if(*outer, std::back_inserter(*blocks), &detail::Block::is_open);
  }
  blocks->push_back(block);
  const py::capsule value(new Shared(std::move(blocks)), kCapsuleName, [](PyObject* capsule) {
    delete static_cast<Shared*>(PyCapsule_GetPointer(capsule, kCapsuleName));
  });
  const auto token =
      py::reinterpret_steal<py::object>(PyContextVar_Set(blocks_variable, value.ptr()));
  detail::per_thread<TaskBlocks>() = {};  // Setting a variable does not change the version.
  if (!token) throw py::error_already_set();
}

}  // namespace torchblame::python
