// Where the patch to a DataLoader hands over each batch. It runs for every one, so it asks Python
// little.

#include "anomaly/session/loader.h"

#include <c10/util/hash.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "anomaly/base/switches.h"
#include "anomaly/explain/introductions.h"
#include "bindings/cpython/convert.h"
#include "bindings/cpython/report_dict.h"
#include "bindings/module/entry_points.h"
#include "bindings/viewer/stored.h"

namespace torchblame::python {
namespace {

constexpr std::size_t kMaxIndices = 65536;
constexpr std::size_t kMaxFollowedTensors = 16;

using Source = std::shared_ptr<detail::BatchSource>;

std::string index_text(py::handle index) {
  int overflows = 1;
  const long long value =
      PyLong_CheckExact(index.ptr()) ? PyLong_AsLongLongAndOverflow(index.ptr(), &overflows) : 0;
  return overflows == 0 ? std::to_string(value) : to_utf8(py::str(ask_python("index_text", index)));
}

// `index` is None for a dataset that has no indices.
detail::Batch batch_at(py::handle index) {
  detail::Batch batch;
  if (index.is_none()) return batch;
  if (!py::isinstance<py::list>(index) && !py::isinstance<py::tuple>(index))
    return {{index_text(index)}};
  batch.indices.reserve(std::min(py::len(index), kMaxIndices));
  for (const py::handle each : index) {
    if (batch.indices.size() == kMaxIndices) break;
    batch.indices.push_back(index_text(each));
  }
  return batch;
}

std::vector<at::Tensor> watched_tensors(py::handle batch) {
  return detail::is_scanning_ops() ? tensors_within(batch) : std::vector<at::Tensor>();
}

std::span<const at::Tensor> followed(std::span<const at::Tensor> tensors) {
  return tensors.first(std::min(tensors.size(), kMaxFollowedTensors));
}

// Batches are of one kind if their tensors agree in dtype and in the number of dimensions.
std::size_t kind_of_batch(std::span<const at::Tensor> tensors) {
  std::size_t kind = 0;
  for (const at::Tensor& tensor : followed(tensors)) {
    const detail::Form form = detail::seen_now(tensor).form;
    kind = c10::hash_combine(kind, c10::get_hash(static_cast<int>(form.type), form.rank()));
  }
  return kind;
}

Source read_source(py::handle fields) {
  auto source = std::make_shared<detail::BatchSource>();
  stored::read(fields, "source", *source, stored::From::OwnCode);
  return source;
}

py::object with_trails(const Source& source, py::handle values) {
  return stored::write(detail::BatchSource{
      source->sample_line, detail::follow_batch(followed(watched_tensors(values)), *source)});
}

// This is for a batch that stays in its process.
void note_batch(py::handle values, py::handle index, bool is_stacked, const Source& source) {
  const std::vector<at::Tensor> tensors = watched_tensors(values);
  if (tensors.empty()) return;
  detail::Batch batch = batch_at(index);
  batch.is_stacked = is_stacked;
  batch.source = source;
  auto flaws = detail::examine_batch(tensors, batch, false);
  detail::adopt_batch(tensors, std::move(batch), std::move(flaws));
}

// The result travels from a worker to `adopt_batch`.
py::object examine_batch(py::handle values, py::handle index, bool is_stacked) {
  const std::vector<at::Tensor> tensors = watched_tensors(values);
  if (tensors.empty()) return py::none();
  const detail::Batch batch = batch_at(index);
  py::list flaws;
  for (const auto& flaw : detail::examine_batch(tensors, batch, true)) {
    const std::optional<detail::Diagnosis>& birth = flaw.note.from_worker;
    flaws.append(py::make_tuple(flaw.tensor, static_cast<int>(flaw.kind),
                                static_cast<int>(flaw.how), flaw.looks_like_mask, flaw.note.samples,
                                birth ? py::object(to_dict(*birth)) : py::none()));
  }
  return py::make_tuple(batch.indices, flaws, is_stacked, kind_of_batch(tensors));
}

void adopt_batch(py::handle values, const py::tuple& examined, const Source& source) {
  const std::vector<at::Tensor> tensors = watched_tensors(values);
  if (tensors.empty()) return;
  std::vector<detail::BatchFlaw> flaws;
  for (const py::handle item : examined[1]) {
    const auto flaw = item.cast<py::tuple>();
    flaws.push_back(
        {flaw[0].cast<std::size_t>(),
         static_cast<detail::NonFinite>(flaw[1].cast<int>()),
         static_cast<detail::HowBorn>(flaw[2].cast<int>()),
         flaw[3].cast<bool>(),
         {flaw[4].cast<std::vector<std::string>>(),
          flaw[5].is_none() ? std::nullopt : std::optional(diagnosis_from_dict(flaw[5]))}});
  }
  detail::Batch batch{examined[0].cast<detail::RecordVector<std::string>>(),
                      examined[2].cast<bool>(), source};
  for (const at::Tensor& tensor : followed(tensors))
    batch.from_worker.push_back(detail::storage_of(tensor));
  detail::adopt_batch(tensors, std::move(batch), std::move(flaws));
}

}  // namespace

void bind_loader(py::module_& module) {
  py::class_<detail::BatchSource, Source>(module, "BatchSource", py::module_local())
      .def(py::init(&read_source))
      .def("sample_line", [](const Source& source) { return stored::write(source->sample_line); })
      .def("with_trails", with_trails);
  module.def("note_batch", note_batch);
  module.def("examine_batch", examine_batch);
  module.def("adopt_batch", adopt_batch);
}

}  // namespace torchblame::python
