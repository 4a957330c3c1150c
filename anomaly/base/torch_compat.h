#pragma once

// Every difference between torch versions, and every reach past torch's public C++ API.

#include <c10/core/TensorImpl.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/edge.h>
#include <torch/csrc/autograd/graph_task.h>
#if __has_include(<torch/csrc/autograd/node.h>)
#include <torch/csrc/autograd/node.h>
#else
#include <torch/csrc/autograd/function.h>
#endif

#include <cstring>
#include <memory>
#include <utility>

#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
#define TORCHBLAME_HAS_NODE_CREATION_HOOKS
#endif

namespace torchblame::detail {

using torch::autograd::Edge;
using torch::autograd::Node;

/// A `shared_ptr` up to torch 2.12, an `intrusive_ptr` after.
using NodePtr = decltype(Edge::function);

/// True while the engine runs a node or a callback on this thread, whichever thread has called it.
inline bool is_in_backward_pass() {
  return torch::autograd::get_current_graph_task_id() != -1;
}

template <class T>
std::weak_ptr<T> weakly(const std::shared_ptr<T>& pointer) {
  return pointer;
}

template <class T>
c10::weak_intrusive_ptr<T> weakly(const c10::intrusive_ptr<T>& pointer) {
  return c10::weak_intrusive_ptr<T>(pointer);
}

using WeakNode = decltype(weakly(NodePtr()));

/// The node of a Python Function, which holds it weakly up to torch 2.12.
template <class Pointer>
NodePtr owned_node(const Pointer& pointer) {
  if constexpr (requires { pointer.lock(); }) {
    return pointer.lock();
  } else {
    return pointer;
  }
}

/// A node's metadata if it has any. `Node::metadata` would create it.
inline torch::autograd::AnomalyMetadata* existing_metadata(const Node& node) {
  struct Access : Node {
    static auto member() { return &Access::anomaly_metadata_; }
  };
  return (node.*Access::member()).get();
}

/// A tensor's sizes and strides, without the test for a subclass that has its own.
inline const c10::impl::SizesAndStrides& sizes_and_strides_of(const c10::TensorImpl& tensor) {
  struct Access : c10::TensorImpl {
    static auto member() { return &Access::sizes_and_strides_; }
  };
  return tensor.*Access::member();
}

/// The identity of the version counter that a tensor shares with its views. May be null.
inline const void* version_counter_of(const c10::TensorImpl& tensor) {
  static_assert(sizeof(c10::VariableVersion) == sizeof(void*));
  const void* counter = nullptr;
  std::memcpy(static_cast<void*>(&counter), static_cast<const void*>(&tensor.version_counter()),
              sizeof(counter));
  return counter;
}

}  // namespace torchblame::detail
