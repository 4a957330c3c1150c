#include "bindings/cpython/holdings.h"

#include <pybind11/numpy.h>

#include <algorithm>
#include <deque>
#include <new>
#include <unordered_map>

#include "anomaly/tensors/tensors.h"
#include "bindings/cpython/convert.h"
#include "bindings/cpython/object_set.h"

namespace torchblame::python {
namespace {

// Any container with this many entries that hold tensors is a holder, and a list with a few.
constexpr std::int64_t kManyEntries = 8;
constexpr std::int64_t kFewEntries = 3;

// An object of a module that has not been imported is null, as nothing can be one of its instances.
PyTypeObject* loaded_type(const char* module, const char* name) {
  PyObject* loaded = PyDict_GetItemString(PyImport_GetModuleDict(), module);
  PyObject* type = loaded != nullptr && PyModule_Check(loaded)
                       ? PyDict_GetItemString(PyModule_GetDict(loaded), name)
                       : nullptr;
  return type != nullptr && PyType_Check(type) ? reinterpret_cast<PyTypeObject*>(type) : nullptr;
}

bool is_instance(py::handle object, PyTypeObject* type) {
  return type != nullptr && PyObject_TypeCheck(object.ptr(), type) != 0;
}

struct KnownTypes {
  PyTypeObject* array = loaded_type("numpy", "ndarray");
  PyTypeObject* deque = loaded_type("collections", "deque");
  PyTypeObject* module = loaded_type("torch.nn", "Module");
  PyTypeObject* optimizer = loaded_type("torch.optim", "Optimizer");
  PyTypeObject* cache = loaded_type("functools", "_lru_cache_wrapper");
};

// A search in breadth, so that each object gets its shortest name. It runs no Python and allocates
// no object, so nothing can be freed meanwhile.
class HeapSearch {
 public:
  HeapSearch(const py::list& barriers, detail::TimeLimit& limit) : limit_(limit) {
    for (const py::handle each : barriers) seen_.insert(each.ptr());
  }

  void add_round(py::handle roots) {
    for (const py::handle root : roots) {
      current_ = -1 - roots_++;
      reach(root.ptr());
    }
    const auto visit = [](PyObject* referent, void* self) {
      return static_cast<HeapSearch*>(self)->reach(referent) ? 0 : -1;
    };
    for (; next_ < objects.size() && !is_short && !limit_.is_over(); ++next_) {
      PyObject* object = objects[next_];
      current_ = static_cast<std::int32_t>(next_);
      if (PyObject_IS_GC(object) != 0 && expanded_.insert(object))
        Py_TYPE(object)->tp_traverse(object, visit, this);
    }
  }

  const KnownTypes types;
  std::deque<PyObject*> objects;
  std::deque<std::int32_t> parents;
  bool is_short = false;

 private:
  bool reach(PyObject* object) {
    try {
      const bool is_array = Py_TYPE(object) == types.array;
      if (PyObject_IS_GC(object) == 0 && !is_array) return true;
      // Each holder of a tensor gets it, as a container must not lose its last entry to a variable.
      if (!seen_.insert(object) && !is_array && !is_tensor(object)) return true;
      parents.push_back(current_);
      objects.push_back(object);
    } catch (const std::bad_alloc&) {  // The error must not pass through CPython's frames.
      is_short = true;
    }
    return !is_short;
  }

  detail::TimeLimit& limit_;
  ObjectSet seen_;
  ObjectSet expanded_;
  std::size_t next_ = 0;
  std::int32_t current_ = 0;
  std::int32_t roots_ = 0;
};

// Keeps only the objects that lead to a tensor, an array, a module or an optimizer.
std::vector<Holdings::Link> links_of(HeapSearch& search) {
  const KnownTypes& types = search.types;
  const std::size_t count = search.objects.size();
  std::vector<bool> is_kept(count);
  std::unordered_map<const PyTypeObject*, bool> is_wanted;
  std::pair<const PyTypeObject*, bool> latest{};
  for (std::size_t i = count; i-- > 0;) {
    PyObject* object = search.objects[i];
    if (Py_TYPE(object) != latest.first) {
      const auto [known, is_new] = is_wanted.try_emplace(Py_TYPE(object));
      if (is_new) {
        known->second = is_tensor(object) || Py_TYPE(object) == types.array ||
                        is_instance(object, types.module) || is_instance(object, types.optimizer);
      }
      latest = *known;
    }
    if (latest.second) is_kept[i] = true;
    if (is_kept[i] && search.parents[i] >= 0)
      is_kept[static_cast<std::size_t>(search.parents[i])] = true;
  }
  std::vector<Holdings::Link> links;
  links.reserve(static_cast<std::size_t>(std::count(is_kept.begin(), is_kept.end(), true)));
  // The number of each link takes the place of its parent's, which is no longer needed.
  for (std::size_t i = 0; i < count; ++i) {
    if (!is_kept[i]) continue;
    std::int32_t parent = search.parents[i];
    if (parent >= 0) parent = search.parents[static_cast<std::size_t>(parent)];
    if (parent >= 0) ++links[static_cast<std::size_t>(parent)].branches;
    search.parents[i] = static_cast<std::int32_t>(links.size());
    links.push_back({py::reinterpret_borrow<py::object>(search.objects[i]), parent});
  }
  return links;
}

// An object's attributes and a module's tables lie in dictionaries, which the program never names.
bool is_namespace(py::handle dictionary, py::handle parent) {
  if (PyType_Check(parent.ptr())) return true;
  if (PyDict_Check(parent.ptr())) {
    return std::ranges::any_of(std::array{"_modules", "_parameters", "_buffers"},
                               [&](const char* key) {
                                 return PyDict_GetItemString(parent.ptr(), key) == dictionary.ptr();
                               });
  }
  if (Py_TYPE(parent.ptr())->tp_dictoffset == 0) return false;
  const auto own =
      py::reinterpret_steal<py::object>(PyObject_GenericGetDict(parent.ptr(), nullptr));
  PyErr_Clear();
  return own.is(dictionary);
}

bool is_container(const Holdings::Link& link, py::handle parent, const KnownTypes& types) {
  PyObject* object = link.object.ptr();
  if (link.branches < kFewEntries) return false;
  if (PyList_Check(object) || is_instance(object, types.deque) || is_instance(object, types.cache))
    return true;
  if (link.branches < kManyEntries) return false;
  return PyTuple_Check(object) || PyAnySet_Check(object) ||
         (PyDict_Check(object) && !(parent && is_namespace(object, parent)));
}

// The memory of an array is that of its base, which may be a tensor.
void add_array(detail::Holding& holding, py::handle array, PyTypeObject* array_type) {
  const auto bytes_of = [](py::handle each) { return each.attr("nbytes").cast<std::int64_t>(); };
  py::handle owner = array;
  for (PyObject* base = nullptr; (base = py::detail::array_proxy(owner.ptr())->base) != nullptr;
       owner = base) {
    if (is_tensor(base)) {
      const c10::StorageImpl* storage = detail::storage_of(to_tensor(base));
      if (storage != nullptr)
        holding.arrays.push_back({detail::data_of(*storage),
                                  static_cast<std::int64_t>(storage->nbytes()), bytes_of(array)});
    }
    if (Py_TYPE(base) != array_type) return;  // The base may be a file that is mapped.
  }
  holding.arrays.push_back(
      {py::detail::array_proxy(owner.ptr())->data, bytes_of(owner), bytes_of(array)});
}

}  // namespace

Holdings::Holdings(const py::list& rounds, const py::list& barriers, detail::TimeLimit& limit) {
  {
    HeapSearch search(barriers, limit);
    for (const py::handle roots : rounds) search.add_round(roots);
    has_run_out_of_memory = search.is_short;
    links_ = links_of(search);
  }
  group();
}

void Holdings::group() {
  const KnownTypes types;
  const auto link_at = [&](std::int64_t index) -> const Link& {
    return links_[static_cast<std::size_t>(index)];
  };
  // The outermost container with many entries wins, and else the outermost with a few.
  std::vector<std::int64_t> containers(links_.size(), -1);
  std::vector<std::int64_t> holding_of(links_.size(), -1);
  for (std::size_t i = 0; i < links_.size(); ++i) {
    const Link& link = links_[i];
    const py::handle parent =
        link.parent < 0 ? py::handle() : py::handle(link_at(link.parent).object);
    std::int64_t container =
        link.parent < 0 ? -1 : containers[static_cast<std::size_t>(link.parent)];
    const bool is_in_pile = container >= 0 && link_at(container).branches >= kManyEntries;
    if (!is_in_pile && (container < 0 || link.branches >= kManyEntries) &&
        is_container(link, parent, types))
      container = static_cast<std::int64_t>(i);
    containers[i] = container;

    const bool is_module = is_instance(link.object, types.module);
    if (is_module) modules.append(link.object);
    if ((is_module && !is_in_pile) || is_instance(link.object, types.optimizer))
      owners_of_state.append(link.object);
    const bool is_array = Py_TYPE(link.object.ptr()) == types.array;
    if (!is_array && !is_tensor(link.object)) continue;

    const std::size_t holder = container < 0 ? i : static_cast<std::size_t>(container);
    if (holding_of[holder] < 0) {
      holding_of[holder] = std::ssize(all);
      holders_.push_back(static_cast<std::int64_t>(holder));
      all.push_back({.entries = container < 0 ? 0 : link_at(container).branches,
                     .transience = link.parent < 0 ? static_cast<int>(-link.parent) : 0});
    }
    detail::Holding& holding = all[static_cast<std::size_t>(holding_of[holder])];
    if (is_array) {
      add_array(holding, link.object, types.array);
    } else {
      holding.tensors.push_back(to_tensor(link.object));
    }
  }
}

std::pair<std::size_t, py::list> Holdings::path_to(std::size_t holding) const {
  py::list path;
  std::int64_t index = holders_[holding];
  for (; index >= 0; index = links_[static_cast<std::size_t>(index)].parent)
    path.append(links_[static_cast<std::size_t>(index)].object);
  PyList_Reverse(path.ptr());
  return {static_cast<std::size_t>(-1 - index), path};
}

}  // namespace torchblame::python
