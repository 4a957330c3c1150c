#include "bindings/cpython/frozen.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "bindings/cpython/code_owner.h"
#include "bindings/cpython/python_compat.h"

namespace torchblame::python {
namespace {

constexpr std::size_t kMaxModuleDepth = 32;
constexpr int kMaxVisitedModules = 1'000'000;

PyTypeObject* module_type = nullptr;
PyObject* wrapped_names = nullptr;
PyObject* wrapper_classes = nullptr;

std::string_view ascii_of(PyObject* text) {
  if (!PyUnicode_Check(text) || PyUnicode_IS_ASCII(text) == 0) return {};
  return static_cast<const char*>(PyUnicode_DATA(text));
}

// A lone surrogate stands for a byte of a file's name that was not UTF-8.
template <class Text>
void append_utf8(PyObject* text, Text& into) {
  constexpr std::array<unsigned, 4> kLeads{0, 0xc0, 0xe0, 0xf0};
  for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); ++i) {
    const Py_UCS4 letter = PyUnicode_READ_CHAR(text, i);
    const bool is_byte = letter < 0x80 || (letter >= 0xdc80 && letter <= 0xdcff);
    const int more = is_byte ? 0 : 1 + (letter >= 0x800 ? 1 : 0) + (letter >= 0x10000 ? 1 : 0);
    for (int left = more; left >= 0; --left) {
      const Py_UCS4 bits = letter >> (6 * left);
      const auto byte =
          static_cast<char>(left == more ? kLeads.at(more) | bits : 0x80 | (bits & 0x3f));
      into.append({&byte, 1});
    }
  }
}

std::span<PyObject* const> items_of(PyObject* tuple) {
  return {reinterpret_cast<PyTupleObject*>(tuple)->ob_item,
          static_cast<std::size_t>(PyTuple_GET_SIZE(tuple))};
}

bool has_text(PyObject* tuple, std::string_view text) {
  return std::ranges::count(items_of(tuple), text, ascii_of) > 0;
}

PyCodeObject* code_of(const detail::RawFrame& frame) {
  return static_cast<PyCodeObject*>(const_cast<void*>(frame.code));
}

// Dynamo rewrites a function to call its graph, from a line that has nothing to do with it.
bool calls_compiled_graph(const PyCodeObject& code, const PyCodeObject& callee) {
  return ascii_of(callee.co_filename).ends_with("/torch/_dynamo/eval_frame.py") &&
         std::ranges::any_of(items_of(code.co_names), [](PyObject* name) {
           return ascii_of(name).starts_with("__compiled_fn");
         });
}

// `namedtuple` and `dataclass` write methods that have no file.
bool is_written_by_python(const PyCodeObject& code) {
  const std::span variables = items_of(code.co_localsplusnames);
  return ascii_of(code.co_filename) == "<string>" &&
         (ascii_of(code.co_qualname).starts_with("__create_fn__") ||
          (!variables.empty() && ascii_of(variables[0]) == "_cls"));
}

// A forked worker still has the frames of the loop that has started it, which is not running.
bool is_outside_worker(std::span<const detail::RawFrame> inner_frames) {
  return std::ranges::any_of(inner_frames, [](const detail::RawFrame& frame) {
    return ascii_of(code_of(frame)->co_name) == "_worker_loop" &&
           ascii_of(code_of(frame)->co_filename).ends_with("/torch/utils/data/_utils/worker.py");
  });
}

template <class Visit>
void each_item(PyObject* dictionary, Visit visit) {
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; dictionary != nullptr && PyDict_Check(dictionary) &&
                                PyDict_Next(dictionary, &position, &key, &value) != 0;)
    visit(key, value);
}

bool is_module(PyObject* object) {
  return object != nullptr && PyType_IsSubtype(Py_TYPE(object), module_type) != 0;
}

PyObject* attributes_of(PyObject* object) {
  PyObject** attributes = _PyObject_GetDictPtr(object);
  return attributes == nullptr ? nullptr : *attributes;
}

bool is_wrapper(PyObject* module) {
  return std::ranges::any_of(items_of(Py_TYPE(module)->tp_mro), [](PyObject* base) {
    return has_text(wrapper_classes, reinterpret_cast<PyTypeObject*>(base)->tp_name);
  });
}

// Finds the longest way from any module that it is offered to one of its descendants.
class ModuleSearch {
 public:
  explicit ModuleSearch(const void* sought) : sought_(sought) {}

  void offer(PyObject* root) {
    has_found_ = false;
    if (is_module(root)) descend(root, 0);
  }

  bool write_name(detail::PathText& name) const {
    name.clear();
    for (PyObject* part : std::span(longest_).first(longest_depth_)) {
      if (part == nullptr) continue;
      if (!name.view().empty()) name.append(".");
      append_utf8(part, name);
    }
    return longest_depth_ > 0;
  }

 private:
  void descend(PyObject* module, std::size_t depth) {
    has_found_ = module == sought_;
    if (has_found_ && depth > longest_depth_) {
      longest_ = way_;
      longest_depth_ = depth;
    }
    if (has_found_ || depth == kMaxModuleDepth || ++visited_ > kMaxVisitedModules) return;
    const std::span above = std::span(modules_).first(depth);
    if (std::ranges::count(above, module) > 0) return;
    modules_.at(depth) = module;
    each_item(attributes_of(module), [&](PyObject* table, PyObject* children) {
      if (ascii_of(table) != "_modules") return;
      each_item(children, [&](PyObject* name, PyObject* child) {
        if (has_found_ || !is_module(child) || !PyUnicode_Check(name)) return;
        const bool is_wrapped = has_text(wrapped_names, ascii_of(name)) ||
                                (ascii_of(name) == "module" && is_wrapper(module));
        way_.at(depth) = is_wrapped ? nullptr : name;
        descend(child, depth + 1);
      });
    });
  }

  const void* sought_;
  std::array<PyObject*, kMaxModuleDepth> modules_{};
  std::array<PyObject*, kMaxModuleDepth> way_{};
  std::array<PyObject*, kMaxModuleDepth> longest_{};
  std::size_t longest_depth_ = 0;
  int visited_ = 0;
  bool has_found_ = false;
};

// The owners are looked for among the variables of the thread's frames.
bool name_module(const void* module, detail::PathText& name) {
  const PyThreadState* thread = PyGILState_GetThisThreadState();
  if (thread == nullptr) return false;
  ModuleSearch search(module);
  const PyObject* searched_globals = nullptr;
  each_own_frame(thread, [&](const PyCodeObject& code, PyObject* globals, auto variable) {
    for (int i = 0; i < code.co_nlocalsplus; ++i) search.offer(variable(i));
    if (std::exchange(searched_globals, globals) != globals)
      each_item(globals, [&](PyObject* /*name*/, PyObject* value) { search.offer(value); });
  });
  return search.write_name(name);
}

std::optional<std::int64_t> dataset_index() {
  const PyThreadState* thread = PyGILState_GetThisThreadState();
  if (thread == nullptr) return std::nullopt;
  DatasetIndex index;
  each_own_frame(thread, [&](const PyCodeObject& code, PyObject* /*globals*/, auto variable) {
    index.offer(code, code.co_argcount == 2 ? variable(1) : nullptr);
  });
  return index.value();
}

}  // namespace

// The outermost `__getitem__` inside the loader's own `fetch` has the dataset's index.
void DatasetIndex::offer(const PyCodeObject& code, PyObject* second_argument) {
  if (ascii_of(code.co_name) == "__getitem__" && code.co_argcount == 2) inner_ = second_argument;
  if (ascii_of(code.co_qualname) == "_MapDatasetFetcher.fetch") index_ = inner_;
}

std::optional<std::int64_t> DatasetIndex::value() const {
  if (index_ == nullptr || !PyLong_CheckExact(index_)) return std::nullopt;
  int overflows = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(index_, &overflows);
  return overflows == 0 ? std::optional(value) : std::nullopt;
}

bool waits_for_ranks(const PyCodeObject& code) {
  return ascii_of(code.co_filename).ends_with("/torch/distributed/distributed_c10d.py") ||
         ascii_of(code.co_name) == "_engine_run_backward";
}

bool sketch_frame(std::span<const detail::RawFrame> frames, std::size_t which,
                  detail::RecordedFrame& into) {
  PyCodeObject* code = code_of(frames[which]);
  const std::ptrdiff_t offset =
      static_cast<const char*>(frames[which].position) - bytecode_of(code);
  // A signal may have stopped the thread in the middle of entering the frame.
  if (!PyCode_Check(code) || !has_started(code, offset) || offset / 2 >= Py_SIZE(code))
    return false;
  if (is_written_by_python(*code) || is_outside_worker(frames.first(which))) return false;
  into.offset = static_cast<int>(offset);
  append_utf8(code->co_filename, into.file);
  append_utf8(code->co_qualname, into.function);
  PyObject* caller = which + 1 < frames.size() ? code_of(frames[which + 1])->co_filename : nullptr;
  into.owner = which > 0 && calls_compiled_graph(*code, *code_of(frames[which - 1]))
                   ? detail::Owner::Framework
                   : owner_of(code->co_filename, caller, code->co_name);
  if (into.owner == detail::Owner::Framework) {
    constexpr std::string_view kTorch = "/torch/";
    const std::string_view file = into.file.view();
    if (const std::size_t folder = file.rfind(kTorch); folder != std::string_view::npos)
      into.role = detail::role_in_torch(file.substr(folder + kTorch.size()), into.function.view());
    return true;
  }
  int end_line = 0;
  PyCode_Addr2Location(code, static_cast<int>(offset), &into.line, &into.column, &end_line,
                       &into.end_column);
  if (end_line != into.line) into.end_column = -1;
  return true;
}

detail::FrozenProgram frozen_python(py::handle module_class, const py::tuple& wrapped,
                                    const py::tuple& wrappers) {
  module_type = reinterpret_cast<PyTypeObject*>(module_class.inc_ref().ptr());
  wrapped_names = wrapped.inc_ref().ptr();
  wrapper_classes = wrappers.inc_ref().ptr();
  return {name_module, dataset_index, forget_shutdown};
}

}  // namespace torchblame::python
