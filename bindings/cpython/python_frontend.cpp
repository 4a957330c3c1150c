#include "bindings/cpython/python_frontend.h"

#include "anomaly/base/frontend.h"
#include "anomaly/base/shared_state.h"
#include "bindings/cpython/convert.h"
#include "bindings/cpython/metadata.h"
#include "bindings/cpython/report_dict.h"
#include "bindings/cpython/saved_tensors.h"

namespace torchblame::python {
namespace {

using detail::LogLevel;
using detail::NodeSlots;

// `read(answer)`, or an empty result if there is no answer or Python is gone.
template <class Read, class MakeArguments>
auto ask(const char* function, MakeArguments make_arguments, Read read) {
  using Result = decltype(read(py::object()));
  const Gil gil;
  if (!gil) return Result();
  const py::object answer = ask_python(function, *make_arguments());
  return answer.is_none() ? Result() : read(answer);
}

py::tuple no_arguments() {
  return py::tuple(0);
}

class PythonFrontend final : public detail::Frontend {
 public:
  bool is_native() const override { return false; }

  [[gnu::hot, gnu::flatten]] void attach(NodeSlots& slots) override { attach_dict(slots); }
  [[gnu::hot, gnu::flatten]] void detach(NodeSlots& slots) override { detach_dict(slots); }

  void mirror_stack(NodeSlots& slots) override {
    if (const Gil gil; gil) ask_python("mirror_stack", own_dict(slots));
  }

  void mirror_parent(NodeSlots& slots, const detail::NodePtr& parent) override {
    if (const Gil gil; gil) own_dict(slots)["parent_"] = from_node(parent);
  }

  std::vector<detail::StateTensor> state() override { return ask("state", no_arguments, state_in); }

  std::vector<detail::StateTensor> search_for_state() override {
    return ask("search_for_state", no_arguments, state_in);
  }

  std::optional<detail::Name> name_of(const void* storage, bool may_search) override {
    return ask(
        "name_of",
        [&] { return py::make_tuple(reinterpret_cast<std::uintptr_t>(storage), may_search); },
        name_from_dict);
  }

  std::optional<std::string> batch_summary() override {
    return ask("batch_summary", no_arguments,
               [](const py::object& text) { return std::optional(to_utf8(text)); });
  }

  std::vector<at::Tensor> inner_tensors(const at::Tensor& tensor) override {
    return ask("inner_tensors", [&] { return py::make_tuple(from_tensor(tensor)); }, tensors_in);
  }

  std::vector<at::Tensor> saved_tensors(const detail::NodePtr& node) override {
    const Gil gil;
    return gil ? saved_tensors_of(node) : std::vector<at::Tensor>();
  }

  bool has_optimizer() override {
    return ask("has_optimizer", no_arguments,
               [](const py::object& answer) { return answer.cast<bool>(); });
  }

  bool is_capturing(c10::Device device) override {
    return ask(
        "is_capturing", [&] { return py::make_tuple(c10::DeviceTypeName(device.type(), true)); },
        [](const py::object& answer) { return answer.cast<bool>(); });
  }

  void run_unlocked(const std::function<void()>& work) override {
    if (is_shut_down() || PyGILState_Check() == 0) return work();
    without_gil(work);
  }

  void run_inside_op(const std::function<void()>& work) override {
    try {
      run_unlocked(work);
    } catch (const Error& error) {
      const Gil gil;
      if (!gil) throw;
      set_python_error(error);
      throw py::error_already_set();
    }
  }

  std::optional<std::int64_t> rank() override {
    return ask("rank", no_arguments,
               [](const py::object& rank) { return std::optional(rank.cast<std::int64_t>()); });
  }

  // A filter may turn the warning into an error, which is the program's wish.
  void warn(const Report& report) override {
    if (const Gil gil; gil) answers().attr("warn")(to_dict(report));
  }

  void announce(const Report& report) override {
    if (const Gil gil; gil) ask_python("announce", to_dict(report));
  }

  bool logs(LogLevel level) override {
    return ask(
        "logs", [&] { return py::make_tuple(level == LogLevel::Warning); },
        [](const py::object& answer) { return answer.cast<bool>(); });
  }

  void log(LogLevel level, const Report& report) override {
    if (const Gil gil; gil) ask_python("log", level == LogLevel::Warning, to_dict(report));
  }
};

}  // namespace

void use_python_frontend() {
  detail::set_frontend(&detail::immortal<PythonFrontend>());
  verify_metadata_layout();
}

}  // namespace torchblame::python
