// What `with detect_anomaly()`, `with step()` and `with ignore()` open and close.
//
// Ctrl-C raises between any two steps of Python code, even at the first of an `__exit__`. So those
// methods are made here: they let Python plan and explain, and open or close in one step of their
// own.

#include <pybind11/stl.h>

#include <algorithm>
#include <map>
#include <memory>
#include <thread>
#include <unordered_map>
#include <utility>

#include "anomaly/base/progress.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/session/scope.h"
#include "bindings/cpython/metadata.h"
#include "bindings/cpython/patch_group.h"
#include "bindings/cpython/task_blocks.h"
#include "bindings/module/entry_points.h"

namespace torchblame::python {
namespace {

using detail::Block;

// Opening and closing run no Python, and do nothing if they have been done.
class Guard {
 public:
  virtual ~Guard() = default;
  virtual void open() = 0;
  virtual void close() = 0;
  /// True if the running task opened it, as far as that is known.
  virtual bool is_here() const = 0;

  const std::uint64_t tick = detail::next_tick();
};

// The GIL guards this. Its keys are the addresses of objects that its values keep alive.
struct OpenGuards {
  struct OfOwner {
    py::object owner;
    std::shared_ptr<Guard> guard;
  };
  std::unordered_multimap<PyObject*, OfOwner> by_owner;
  std::map<std::uint64_t, py::object> options_by_tick;
  std::unordered_map<const Block*, py::object> step_contexts;
};

OpenGuards& open_guards() {
  return detail::immortal<OpenGuards>();
}

class ScopeGuard final : public Guard {
 public:
  ScopeGuard(std::shared_ptr<detail::Policy> policy, py::object options,
             std::vector<std::shared_ptr<PatchGroup>> patches)
      : policy(std::move(policy)), options_(std::move(options)), patches_(std::move(patches)) {}

  void open() override {
    if (is_open_) return;
    if (policy) make_metadata_on_demand();
    for (const auto& group : patches_) group->prepare();
    for (const auto& group : patches_) group->acquire();
    is_open_ = true;
    thread_ = std::this_thread::get_id();
    if (policy) open_guards().options_by_tick[tick] = options_;
    detail::open_scope(tick, policy);
  }

  void close() override {
    if (!std::exchange(is_open_, false)) return;
    detail::close_scope(tick);
    open_guards().options_by_tick.erase(tick);
    for (const auto& group : patches_) group->release();
  }

  bool is_here() const override { return thread_ == std::this_thread::get_id(); }

  const std::shared_ptr<detail::Policy> policy;

 private:
  py::object options_;
  std::vector<std::shared_ptr<PatchGroup>> patches_;
  std::thread::id thread_;
  bool is_open_ = false;
};

class BlockGuard final : public Guard {
 public:
  BlockGuard(Block::Kind kind, std::optional<std::int64_t> index, py::object context)
      : kind_(kind), index_(index), context_(std::move(context)) {}

  void open() override {
    if (block_) return;
    auto block = std::make_shared<Block>(kind_, index_);
    add_task_block(block);
    block_ = std::move(block);
    if (kind_ == Block::Kind::Step) open_guards().step_contexts[block_.get()] = context_;
  }

  void close() override {
    if (!block_) return;
    block_->close();
    open_guards().step_contexts.erase(std::exchange(block_, nullptr).get());
  }

  bool is_here() const override {
    const detail::Blocks* blocks = task_blocks();
    return blocks != nullptr && std::ranges::count(*blocks, block_) > 0 && block_->holds_here();
  }

 private:
  Block::Kind kind_;
  std::optional<std::int64_t> index_;
  py::object context_;
  std::shared_ptr<Block> block_;
};

// A replayed step has a policy of its own, which overrides the scopes on its thread.
class OwnPolicyGuard final : public Guard {
 public:
  explicit OwnPolicyGuard(std::shared_ptr<detail::Policy> policy) : other_(std::move(policy)) {}
  void open() override { set_open(true); }
  void close() override { set_open(false); }
  bool is_here() const override { return true; }

 private:
  void set_open(bool is_open) {
    if (std::exchange(is_open_, is_open) != is_open)
      other_ = detail::swap_own_policy(std::move(other_));
  }

  std::shared_ptr<detail::Policy> other_;
  bool is_open_ = false;
};

// One object may be entered several times, by several tasks. A generator may leave it on any
// thread.
std::shared_ptr<Guard> take_guard_of(py::handle owner) {
  auto& by_owner = open_guards().by_owner;
  const auto [first, last] = by_owner.equal_range(owner.ptr());
  if (first == last) return nullptr;
  const auto chosen = std::ranges::max_element(first, last, {}, [](const auto& each) {
    return std::pair(each.second.guard->is_here(), each.second.guard->tick);
  });
  return by_owner.extract(chosen).mapped().guard;
}

py::object as_method(const py::cpp_function& function) {
  PyObject* method = PyInstanceMethod_New(function.ptr());
  if (method == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(method);
}

py::object enter_method(const py::object& plan) {
  const auto enter = [plan](const py::object& self) {
    const auto [guard, result] = plan(self).cast<std::pair<std::shared_ptr<Guard>, py::object>>();
    guard->open();
    open_guards().by_owner.emplace(self.ptr(), OpenGuards::OfOwner{self, guard});
    return result;
  };
  return as_method(py::cpp_function(enter, py::name("__enter__")));
}

py::object exit_method(const py::object& leave) {
  const auto exit = [leave](const py::object& self, const py::args& exception) {
    const std::shared_ptr<Guard> guard = take_guard_of(self);
    if (!guard) return;
    try {
      if (!leave.is_none())
        leave(guard, exception.size() > 1 ? py::object(exception[1]) : py::none());
    } catch (const std::exception&) {
      guard->close();
      throw;
    }
    guard->close();
  };
  return as_method(py::cpp_function(exit, py::name("__exit__")));
}

py::list open_steps() {
  std::vector<py::object> contexts;  // A Python list could start the collector, and so any code.
  const auto& known = open_guards().step_contexts;
  if (const detail::Blocks* blocks = task_blocks()) {
    for (const auto& block : *blocks) {
      const auto found = known.find(block.get());
      if (found != known.end() && block->holds_here()) contexts.push_back(found->second);
    }
  }
  return py::cast(contexts);
}

}  // namespace

void bind_guards(py::module_& module) {
  py::class_<PatchGroup, std::shared_ptr<PatchGroup>>(module, "PatchGroup", py::module_local())
      .def(py::init<py::object>())
      .def("add", &PatchGroup::add)
      .def("acquire",
           [](PatchGroup& group) {
             group.prepare();
             group.acquire();
           })
      .def("release", &PatchGroup::release);
  py::class_<Guard, std::shared_ptr<Guard>>(module, "Guard", py::module_local())
      .def("open", &Guard::open)
      .def("close", &Guard::close)
      .def_readonly("tick", &Guard::tick);
  py::class_<ScopeGuard, Guard, std::shared_ptr<ScopeGuard>>(module, "ScopeGuard",
                                                             py::module_local())
      .def(py::init<std::shared_ptr<detail::Policy>, py::object,
                    std::vector<std::shared_ptr<PatchGroup>>>())
      .def_readonly("policy", &ScopeGuard::policy);
  module.def("step_guard",
             [](std::optional<std::int64_t> index, py::object context) -> std::shared_ptr<Guard> {
               return std::make_shared<BlockGuard>(Block::Kind::Step, index, std::move(context));
             });
  module.def("ignore_guard", []() -> std::shared_ptr<Guard> {
    return std::make_shared<BlockGuard>(Block::Kind::Ignore, std::nullopt, py::none());
  });
  module.def("own_policy_guard",
             [](std::shared_ptr<detail::Policy> policy) -> std::shared_ptr<Guard> {
               return std::make_shared<OwnPolicyGuard>(std::move(policy));
             });
  module.def("enter_method", enter_method);
  module.def("exit_method", exit_method);
  module.def("open_steps", open_steps);
  module.def("newest_options", []() -> py::object {
    const auto& options = open_guards().options_by_tick;
    return options.empty() ? py::none() : options.rbegin()->second;
  });
}

}  // namespace torchblame::python
