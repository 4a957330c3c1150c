#include "bindings/cpython/heap.h"

#include <c10/util/flat_hash_map.h>

#include <vector>

namespace torchblame::python {
namespace {

// The search runs no Python and allocates no object, so nothing can be freed meanwhile.
class Reachable {
 public:
  void add(PyObject* object) {
    if (PyObject_IS_GC(object) != 0 && seen_.insert(object).second) objects.push_back(object);
  }

  void add_referents() {
    const auto visit = [](PyObject* referent, void* self) {
      static_cast<Reachable*>(self)->add(referent);
      return 0;
    };
    // NOLINTNEXTLINE(modernize-loop-convert): the loop adds to `objects`
    for (std::size_t next = 0; next < objects.size(); ++next) {
      if (const traverseproc traverse = Py_TYPE(objects[next])->tp_traverse)
        traverse(objects[next], visit, this);
    }
  }

  std::vector<PyObject*> objects;

 private:
  ska::flat_hash_set<PyObject*> seen_;
};

}  // namespace

py::list instances_of(const py::type& type, const py::list& roots) {
  const py::module_ gc = py::module_::import("gc");
  const bool has_frozen = gc.attr("get_freeze_count")().cast<std::size_t>() > 0;
  py::list instances;
  const py::list tracked = gc.attr("get_objects")();
  const auto consider = [&](PyObject* object) {
    if (PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type.ptr())) != 0)
      instances.append(py::handle(object));
  };
  if (has_frozen) {
    Reachable reachable;
    reachable.add(tracked.ptr());
    reachable.add(roots.ptr());
    reachable.add_referents();
    for (PyObject* object : reachable.objects) consider(object);
  } else {
    for (const py::handle object : tracked) consider(object.ptr());
  }
  return instances;
}

}  // namespace torchblame::python
