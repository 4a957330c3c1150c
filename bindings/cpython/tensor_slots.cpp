#include "bindings/cpython/tensor_slots.h"

#include <torch/csrc/autograd/python_variable.h>

#include <cmath>
#include <utility>

#include "anomaly/alarms/last_update.h"
#include "anomaly/base/own_record.h"
#include "anomaly/graph/survey.h"
#include "anomaly/nonfinite/escapes.h"
#include "anomaly/nonfinite/marks.h"
#include "anomaly/record/freezes.h"
#include "anomaly/record/lost_hooks.h"
#include "bindings/cpython/builtins.h"
#include "bindings/cpython/convert.h"

namespace torchblame::python {
namespace {

using detail::FindingForm;

PyCFunctionWithKeywords torchs_numpy = nullptr;
PyCFunction torchs_tolist = nullptr;
PyCFunctionWithKeywords torchs_require_grad = nullptr;
setter torchs_set_requires_grad = nullptr;
setter torchs_set_grad = nullptr;
setter torchs_set_data = nullptr;

bool has_nan(PyObject* value) {
  if (PyFloat_Check(value)) return std::isnan(PyFloat_AS_DOUBLE(value));
  for (Py_ssize_t i = 0; PyList_Check(value) && i < PyList_GET_SIZE(value); ++i) {
    if (has_nan(PyList_GET_ITEM(value, i))) return true;
  }
  return false;
}

void survey_exit(const at::Tensor& tensor, FindingForm way, const detail::ThreadState& thread) {
  static const detail::OpInfo& to_numpy = detail::pseudo_op(detail::kNumPyCall);
  static const detail::OpInfo& to_list = detail::pseudo_op(detail::kListCall);
  detail::Call call(way == FindingForm::NumPy ? to_numpy : to_list);
  call.add(0, tensor);
  detail::log_and_survey(call, thread);
}

PyObject* after_exit(PyObject* self, FindingForm way, PyObject* result) {
  if (result == nullptr || !detail::is_seeking_findings()) return result;
  without_failing("a value that leaves torch", [&] {
    const at::Tensor& tensor = THPVariable_Unpack(self);
    const detail::ThreadState& thread = detail::thread_state();
    if (thread.surveying == detail::Surveying::Ops && thread.unobserved_depth == 0)
      survey_exit(tensor, way, thread);
    detail::note_exit(
        tensor, way,
        !tensor.is_cpu() && detail::may_be_marked(detail::storage_of(tensor)) && has_nan(result));
  });
  return result;
}

PyObject* numpy(PyObject* self, PyObject* args, PyObject* kwargs) {
  return after_exit(self, FindingForm::NumPy, torchs_numpy(self, args, kwargs));
}

PyObject* tolist(PyObject* self, PyObject* args) {
  return after_exit(self, FindingForm::List, torchs_tolist(self, args));
}

int set_grad(PyObject* self, PyObject* gradient, void* closure) {
  if (gradient == Py_None && detail::is_seeking_findings() &&
      detail::thread_state().surveying >= detail::Surveying::Weights) {
    without_failing("the setter of grad", [&] {
      detail::thread_survey().weights.note_dropped_gradient(THPVariable_Unpack(self));
    });
  }
  return torchs_set_grad(self, gradient, closure);
}

// A parameter counts even if it is frozen already, as this line would still keep it so.
bool is_watched_weight(PyObject* self) {
  return detail::is_scanning_ops() && detail::thread_state().unobserved_depth == 0 &&
         (!Py_IS_TYPE(self, reinterpret_cast<PyTypeObject*>(THPVariableClass)) ||
          detail::is_parameter(THPVariable_Unpack(self)));
}

void note_flag_of(PyObject* self) {
  without_failing("the setter of requires_grad",
                  [&] { detail::note_requires_grad(THPVariable_Unpack(self)); });
}

PyObject* require_grad(PyObject* self, PyObject* args, PyObject* kwargs) {
  const bool is_weight = is_watched_weight(self);
  PyObject* result = torchs_require_grad(self, args, kwargs);
  if (result != nullptr && is_weight) note_flag_of(self);
  return result;
}

int set_requires_grad(PyObject* self, PyObject* flag, void* closure) {
  const bool is_weight = is_watched_weight(self);
  const int status = torchs_set_requires_grad(self, flag, closure);
  if (status == 0 && is_weight) note_flag_of(self);
  return status;
}

int set_data(PyObject* self, PyObject* data, void* closure) {
  if (data != nullptr && is_watched_weight(self) && THPVariable_CheckExact(data)) {
    without_failing("the setter of data", [&] {
      detail::carry_freeze_over(THPVariable_Unpack(self), THPVariable_Unpack(data));
      if (detail::own_job() != nullptr)
        detail::note_loss_of_hooks(THPVariable_Unpack(self), THPVariable_Unpack(data));
    });
  }
  const int status = torchs_set_data(self, data, closure);
  if (status != 0 || !detail::is_scanning_ops()) return status;
  without_failing("the setter of data", [&] {
    const at::Tensor& tensor = THPVariable_Unpack(self);
    const detail::ThreadState& thread = detail::thread_state();
    if (tensor.is_cpu() && tensor.requires_grad() && !thread.is_updating &&
        thread.unobserved_depth == 0 && detail::may_be_marked(detail::storage_of(tensor)))
      detail::announce_damage(tensor);
  });
  return status;
}

void wrap_setter(const char* name, setter ours, setter& torchs) {
  auto* descriptor = descriptor_of<PyGetSetDescrObject>("TensorBase", name, PyGetSetDescr_Type);
  if (descriptor == nullptr) return;
  auto* definition = new PyGetSetDef(*descriptor->d_getset);
  torchs = std::exchange(definition->set, ours);
  descriptor->d_getset = definition;
}

}  // namespace

void wrap_tensor_slots() {
  static bool is_done = false;
  if (std::exchange(is_done, true)) return;
  wrap_method("TensorBase", "numpy", METH_VARARGS | METH_KEYWORDS, &numpy, torchs_numpy);
  wrap_method("TensorBase", "tolist", METH_NOARGS, &tolist, torchs_tolist);
  wrap_method("TensorBase", "requires_grad_", METH_VARARGS | METH_KEYWORDS, &require_grad,
              torchs_require_grad);
  wrap_setter("requires_grad", set_requires_grad, torchs_set_requires_grad);
  wrap_setter("grad", set_grad, torchs_set_grad);
  wrap_setter("data", set_data, torchs_set_data);
}

}  // namespace torchblame::python
