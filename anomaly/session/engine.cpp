#include "anomaly/session/engine.h"

#include <torch/csrc/autograd/engine.h>

#include <memory>
#include <typeinfo>
#include <utility>

#include "anomaly/base/shared_state.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/session/backward.h"
#include "anomaly/session/native_errors.h"

namespace torchblame::detail {
namespace {

namespace autograd = torch::autograd;

autograd::Engine& real_engine() {
  static autograd::Engine& engine = autograd::Engine::get_default_engine();
  return engine;
}

// Must forward every public virtual of `Engine`. cmake/CheckEngine.cmake sees to that.
class TracingEngine final : public autograd::Engine {
 public:
  [[gnu::hot]] std::unique_ptr<autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return std::make_unique<NodeTrace>();
  }

  // Only C++ callers come here. Python's `backward` goes straight to its own engine.
  autograd::variable_list execute(const autograd::edge_list& roots,
                                  const autograd::variable_list& inputs, bool keep_graph,
                                  bool create_graph, bool accumulate_grad,
                                  const autograd::edge_list& outputs) override {
    BackwardCall call({.roots = roots,
                       .wanted = outputs,
                       .keep_graph = keep_graph,
                       .accumulates = accumulate_grad});
    call.enter();
    autograd::variable_list results;
    try {
      results =
          real_engine().execute(roots, inputs, keep_graph, create_graph, accumulate_grad, outputs);
    } catch (const std::exception& error) {
      explain_native_backward_error(error, call);
      throw;
    }
    call.leave(results);
    return results;
  }

  c10::intrusive_ptr<at::ivalue::Future> execute_with_graph_task(
      const std::shared_ptr<autograd::GraphTask>& graph_task, NodePtr graph_root,
      autograd::InputBuffer&& input_buffer) override {
    return real_engine().execute_with_graph_task(graph_task, std::move(graph_root),
                                                 std::move(input_buffer));
  }

  std::unique_ptr<autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return real_engine().get_default_saved_variable_hooks();
  }

#ifdef TORCHBLAME_HAS_NODE_CREATION_HOOKS
  std::vector<std::unique_ptr<autograd::NodeCreationHook>> get_node_creation_hooks() override {
    return real_engine().get_node_creation_hooks();
  }
#endif

  void thread_on_exception(const std::shared_ptr<autograd::GraphTask>& graph_task,
                           const NodePtr& node, std::exception& error) override {
    real_engine().thread_on_exception(graph_task, node, error);
  }

  void thread_init(int device, const std::shared_ptr<autograd::ReadyQueue>& ready_queue,
                   bool should_increment) override {
    real_engine().thread_init(device, ready_queue, should_increment);
  }
};

[[gnu::hot]] autograd::Engine& tracing_engine() {
  return immortal<TracingEngine>();
}

}  // namespace

void interpose_engine(bool on) {
  real_engine();  // Before the stub changes.
  autograd::set_default_engine_stub(on ? tracing_engine : real_engine);
}

bool engine_belongs_to_python() {
  const autograd::Engine& engine = real_engine();
  return typeid(engine) != typeid(autograd::Engine);
}

}  // namespace torchblame::detail
