#include "bindings/cpython/stack.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <unordered_map>

#include "anomaly/base/addresses.h"
#include "anomaly/base/shared_state.h"
#include "bindings/cpython/code_owner.h"
#include "bindings/cpython/code_references.h"
#include "bindings/cpython/frozen.h"
#include "bindings/cpython/other_thread.h"
#include "bindings/cpython/python_compat.h"
#include "exceptions/report/text.h"

namespace torchblame::python {
namespace {

using detail::KeptFrame;
using detail::kMaxFrames;
using detail::RawFrame;

PyObject* module_call_code = nullptr;
PyObject* on_module_death = nullptr;
std::atomic<bool> public_walk_forced{false};

PyObject* as_object(const void* address) {
  return const_cast<PyObject*>(static_cast<const PyObject*>(address));
}

py::object referent(PyObject* weak) {
  return py::reinterpret_steal<py::object>(referent_of(weak));
}

// Guarded by the GIL.
class KnownModules {
 public:
  void add(const void* module, PyObject* weak) {
    if (by_address_.size() >= limit_) {
      std::erase_if(by_address_, [](const auto& entry) { return !referent(entry.second.ptr()); });
      limit_ = (2 * by_address_.size()) + kSpare;
    }
    by_address_[module] = py::reinterpret_borrow<py::object>(weak);
  }

  py::list living() const {
    std::vector<py::object> modules;  // A Python list could start the collector, and so any code.
    for (const auto& [address, weak] : by_address_) {
      if (py::object module = referent(weak.ptr())) modules.push_back(std::move(module));
    }
    py::list result;
    for (const py::object& module : modules) result.append(module);
    return result;
  }

 private:
  static constexpr std::size_t kSpare = 256;
  detail::RecordMap<const void*, py::object> by_address_;
  std::size_t limit_ = kSpare;
};

[[gnu::noinline]] std::size_t walk_public(std::span<RawFrame, kMaxFrames> frames) {
  const Gil gil;
  if (!gil) return 0;
  const py::error_scope pending;
  std::size_t count = 0;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame && count < frames.size()) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const auto code =
        py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw)));
    const PyObject* module = nullptr;
    if (code.ptr() == module_call_code) module = py::object(frame.attr("f_locals")["self"]).ptr();
    frames[count++] = {bytecode_of(code.ptr()) + std::max(PyFrame_GetLasti(raw), 0), code.ptr(),
                       module};
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  return count;
}

void append_frame(py::list& rows, const RawFrame& frame, py::object module) {
  const std::ptrdiff_t offset = static_cast<const char*>(frame.position) - bytecode_of(frame.code);
  if (!has_started(static_cast<const PyCodeObject*>(frame.code), offset)) return;
  rows.append(py::make_tuple(py::handle(as_object(frame.code)), offset,
                             module ? std::move(module) : py::none()));
}

py::list rows_of(std::span<const KeptFrame> frames) {
  py::list rows;
  for (const KeptFrame& frame : frames) {
    append_frame(
        rows, frame.raw,
        frame.module_handle == nullptr ? py::object() : referent(as_object(frame.module_handle)));
  }
  return rows;
}

[[gnu::noinline, gnu::cold]] bool has_blamable_file(const void* code) {
  const auto* object = static_cast<const PyCodeObject*>(code);
  return owner_of(object->co_filename, nullptr, object->co_name) != detail::Owner::Framework;
}

// The answer may be that for dead code at the same address. At worst a line is then not known.
bool is_known_to_be_blamable(const void* code) {
  constexpr int kBits = 9;
  static constinit std::array<std::atomic<std::uintptr_t>, 1 << kBits> answers{};
  std::atomic<std::uintptr_t>& slot = answers[detail::hash_address<kBits>(code)];
  const auto address = reinterpret_cast<std::uintptr_t>(code);
  std::uintptr_t answer = slot.load(std::memory_order_relaxed);
  if ((answer | 1) != (address | 1)) slot = answer = address | (has_blamable_file(code) ? 1 : 0);
  return (answer & 1) != 0;
}

// While `call_from` runs, these frames stand in for its caller's and all that are further out.
struct StandIn {
  const void* caller;
  std::vector<RawFrame> frames;  // The innermost comes first.
};

thread_local const StandIn* standing_in = nullptr;
std::atomic<int> stand_ins{0};

[[gnu::noinline, gnu::cold]] std::size_t with_stand_in(std::span<RawFrame, kMaxFrames> frames,
                                                       std::size_t count) {
  if (standing_in == nullptr) return count;
  const auto walked = frames.first(count);
  const auto kept = static_cast<std::size_t>(
      std::ranges::find(walked, standing_in->caller, &RawFrame::code) - walked.begin());
  if (kept == count) return count;
  const std::size_t added = std::min(standing_in->frames.size(), kMaxFrames - kept);
  std::ranges::copy(std::span(standing_in->frames).first(added), frames.subspan(kept).begin());
  return kept + added;
}

class PythonFrames final : public detail::FrameSource {
 public:
  bool would_wait() override { return PyGILState_Check() == 0; }

  [[gnu::hot, gnu::flatten]] std::optional<std::size_t> walk(std::span<RawFrame, kMaxFrames> frames,
                                                             bool may_wait) override {
    const std::optional<std::size_t> count = walk_real(frames, may_wait);
    if (stand_ins.load(std::memory_order_relaxed) == 0 || !count) [[likely]]
      return count;
    return with_stand_in(frames, *count);
  }

  std::optional<std::size_t> walk_real(std::span<RawFrame, kMaxFrames> frames, bool may_wait) {
    const PyThreadState* thread = is_shut_down() ? nullptr : PyGILState_GetThisThreadState();
    if (thread == nullptr) return 0;
#ifdef TORCHBLAME_KNOWS_FRAME_LAYOUT
    if (!public_walk_forced.load(std::memory_order_relaxed)) {
      return walk_own_frames(thread, module_call_code, frames);
    }
#endif
    if (!may_wait && would_wait()) return std::nullopt;
    return walk_public(frames);
  }

  [[gnu::hot, gnu::flatten]] detail::ShortWalk walk_to_caller(
      std::span<RawFrame, kMaxFrames> frames) override {
#ifdef TORCHBLAME_KNOWS_FRAME_LAYOUT
    if (!public_walk_forced.load(std::memory_order_relaxed) &&
        (stand_ins.load(std::memory_order_relaxed) == 0 || standing_in == nullptr)) {
      const PyThreadState* thread = is_shut_down() ? nullptr : PyGILState_GetThisThreadState();
      if (thread == nullptr) return {};
      return walk_own_frames_until(thread, module_call_code, frames,
                                   [](const void* code) { return is_known_to_be_blamable(code); });
    }
#endif
    const std::size_t count = walk(frames, false).value_or(0);
    for (RawFrame& frame : frames.first(count)) frame.module = nullptr;
    return {count};
  }

  bool may_be_blamed(const void* code) override { return is_known_to_be_blamable(code); }

  [[gnu::hot, gnu::flatten]] std::optional<const void*> running_position() override {
#ifdef TORCHBLAME_KNOWS_FRAME_LAYOUT
    const PyThreadState* thread = is_shut_down() ? nullptr : PyGILState_GetThisThreadState();
    if (thread != nullptr) return innermost_position(thread);
#endif
    return nullptr;
  }

  void keep(std::span<const KeptFrame> frames) override {
    keep_code(frames);
#ifndef TORCHBLAME_KNOWS_FRAME_LAYOUT
    if (const Gil gil; gil) take_promised_references();  // The walk has just had the GIL too.
#endif
  }

  void hold_modules(std::span<KeptFrame> frames) override {
    const Gil gil;
    if (!gil) return;
    const py::error_scope pending;
    for (KeptFrame& frame : frames) {
      PyObject* weak = PyWeakref_NewRef(as_object(frame.raw.module), on_module_death);
      if (weak == nullptr) continue;
      frame.module_handle = weak;
      frame.module_witness = const_cast<const void* const*>(
          reinterpret_cast<void* const*>(&reinterpret_cast<PyWeakReference*>(weak)->wr_object));
      detail::immortal<KnownModules>().add(frame.raw.module, weak);
    }
  }

  void drop(std::span<const KeptFrame> frames) override {
    const Gil gil;
    if (!gil) return;
    release_code(frames);
    for (const KeptFrame& frame : frames) Py_XDECREF(as_object(frame.module_handle));
  }

  detail::Stack resolve(std::span<const KeptFrame> frames) override {
    const Gil gil;
    if (!gil) return {};
    return to_stack(ask_python("describe", rows_of(frames)));
  }

  bool sketch(std::span<const RawFrame> frames, std::size_t which,
              detail::RecordedFrame& into) override {
    return sketch_frame(frames, which, into);
  }

  const void* own_thread() override {
    return is_shut_down() ? nullptr : PyGILState_GetThisThreadState();
  }

  detail::ThreadSketch look_at_thread(const void* thread) override {
    return look_at_other_thread(*this, thread);
  }
};

template <class T>
std::optional<T> unless_none(py::handle value) {
  if (value.is_none()) return std::nullopt;
  if constexpr (std::is_same_v<T, std::string>) {
    return to_utf8(value);
  } else {
    return value.cast<T>();
  }
}

}  // namespace

void use_python_frames(py::handle module_call) {
  module_call_code = module_call.inc_ref().ptr();
  on_module_death =
      py::cpp_function([](py::handle) { detail::note_module_death(); }).release().ptr();

  prepare_looks_at_threads();
  detail::set_frame_source(&detail::immortal<PythonFrames>());
#ifdef TORCHBLAME_KNOWS_FRAME_LAYOUT
  guard_dying_code();
#endif
}

void force_public_walk(bool on) {
  public_walk_forced = on;
}

py::list current_frames() {
  std::array<RawFrame, kMaxFrames> frames{};
  py::list rows;
  for (std::size_t i = detail::immortal<PythonFrames>().walk(frames, true).value_or(0); i-- > 0;) {
    append_frame(rows, frames[i], py::reinterpret_borrow<py::object>(as_object(frames[i].module)));
  }
  return rows;
}

py::list frames_of(const detail::Trace& trace) {
  return rows_of(trace.kept_frames());
}

py::object call_from(const py::list& rows, const py::object& function, const py::tuple& args,
                     const py::dict& kwargs) {
  std::array<RawFrame, kMaxFrames> real{};
  detail::immortal<PythonFrames>().walk_real(real, true);
  StandIn own{real[0].code, {}};
  for (std::size_t i = rows.size(); i-- > 0;) {
    const auto row = rows[i].cast<py::tuple>();
    const py::object code = row[0];
    const py::object module = row[2];
    if (!PyCode_Check(code.ptr())) throw py::type_error("expected a code object");
    own.frames.push_back({bytecode_of(code.ptr()) + row[1].cast<std::ptrdiff_t>(), code.ptr(),
                          module.is_none() ? nullptr : module.ptr()});
  }
  ++stand_ins;
  const auto restore = c10::make_scope_exit([outer = std::exchange(standing_in, &own)] {
    standing_in = outer;
    --stand_ins;
  });
  return function(*args, **kwargs);
}

detail::Stack to_stack(py::handle rows) {
  detail::Stack stack;
  if (rows.is_none()) return stack;
  for (const py::handle row : rows) {
    stack.push_back({.file = to_utf8(row.attr("file")),
                     .line = row.attr("line").cast<int>(),
                     .function = to_utf8(row.attr("function")),
                     .owner = static_cast<detail::Owner>(row.attr("owner").cast<int>()),
                     .role = static_cast<detail::Role>(row.attr("role").cast<int>()),
                     .module = unless_none<std::string>(row.attr("module")),
                     .source = unless_none<std::string>(row.attr("source")),
                     .column = unless_none<int>(row.attr("column")),
                     .end_column = unless_none<int>(row.attr("end_column")),
                     .names_a_test = row.attr("names_a_test").cast<bool>(),
                     .callee = unless_none<std::string>(row.attr("callee")),
                     .has_changed = row.attr("has_changed").cast<bool>()});
  }
  return stack;
}

py::list positions_of(detail::Frames stack) {
  py::list rows;
  for (const detail::StackFrame& frame : stack) {
    if (frame.owner == detail::Owner::Framework) continue;
    rows.append(py::make_tuple(from_utf8(frame.file), frame.source ? frame.line : 0, frame.column,
                               frame.end_column, frame.owner == detail::Owner::User,
                               frame.names_a_test));
  }
  return rows;
}

py::list known_modules() {
  return detail::immortal<KnownModules>().living();
}

py::dict variables_of(py::handle frame) {
  if (!PyFrame_Check(frame.ptr())) throw py::type_error("expected a frame");
  std::vector<std::pair<py::object, py::object>> found;  // A dictionary could start the collector.
  const auto add = [&](PyObject* name, PyObject* value) {
    found.emplace_back(py::reinterpret_borrow<py::object>(name),
                       py::reinterpret_borrow<py::object>(value));
  };
  if (!each_variable(reinterpret_cast<PyFrameObject*>(frame.ptr()), add))
    return py::dict(frame.attr("f_locals"));
  py::dict variables;
  for (const auto& [name, value] : found) variables[name] = value;
  return variables;
}

}  // namespace torchblame::python
