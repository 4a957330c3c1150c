#include "bindings/cpython/patch_group.h"

#include <algorithm>

namespace torchblame::python {
namespace {

py::object own_attribute(py::handle owner, const py::str& name) {
  return owner.attr("__dict__").attr("get")(name);
}

// This makes a new list, as another thread's import may be going through the old one.
void set_finder(py::handle finder, bool is_wanted) {
  py::list finders;
  if (is_wanted) finders.append(finder);
  PyObject* current = PySys_GetObject("meta_path");
  if (current == nullptr || current == Py_None) return;  // The interpreter is shutting down.
  for (const py::handle each : py::handle(current)) {
    if (!each.is(finder)) finders.append(each);
  }
  PySys_SetObject("meta_path", finders.ptr());
}

}  // namespace

void PatchGroup::add(py::object owner, const py::str& name, py::object make) {
  if (std::ranges::none_of(patches_, [&](const Patch& each) {
        return each.owner.is(owner) && each.name.equal(name);
      })) {
    patches_.push_back({std::move(owner), name, std::move(make)});
  }
  if (users_ == 0) return;
  prepare();
  apply_all();
}

void PatchGroup::prepare() {
  // NOLINTNEXTLINE(modernize-loop-convert): another thread may add a patch while `make` runs
  for (std::size_t i = 0; i < patches_.size(); ++i) {
    if (patches_[i].is_applied) continue;
    py::object original = own_attribute(patches_[i].owner, patches_[i].name);
    if (original.is(patches_[i].original)) continue;
    const py::object make = patches_[i].make;
    py::object replacement = make(original);
    if (patches_[i].is_applied) continue;
    std::swap(patches_[i].original, original);
    std::swap(patches_[i].replacement, replacement);
  }
}

void PatchGroup::apply_all() {
  for (Patch& patch : patches_) {
    if (patch.is_applied || !own_attribute(patch.owner, patch.name).is(patch.original)) continue;
    py::setattr(patch.owner, patch.name, patch.replacement);
    patch.is_applied = true;
  }
}

void PatchGroup::acquire() {
  apply_all();
  if (users_++ == 0 && !finder_.is_none()) set_finder(finder_, true);
}

void PatchGroup::release() {
  if (--users_ > 0) return;
  if (!finder_.is_none()) set_finder(finder_, false);
  for (Patch& patch : patches_) {
    if (!patch.is_applied) continue;
    const py::object current = own_attribute(patch.owner, patch.name);
    // If another library has wrapped ours, it stays. It does nothing while nobody watches.
    if (!current.is(patch.replacement) && !current.is(patch.original)) continue;
    patch.is_applied = false;
    if (!patch.original.is_none()) {
      py::setattr(patch.owner, patch.name, patch.original);
    } else if (!current.is_none()) {
      py::delattr(patch.owner, patch.name);
    }
  }
}

}  // namespace torchblame::python
