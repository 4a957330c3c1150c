#include "bindings/report_dict.h"

#include <fmt/format.h>

#include <cmath>
#include <limits>
#include <type_traits>

#include "exceptions/text.h"

namespace torchblame::python {
namespace {

constexpr int kVersion = 1;
constexpr py::ssize_t kMaxItems = 256;  // More than any report of ours has in a list.

// The one list of each record's fields, for both directions.
template <class Record, class Visit>
void each_field(Record& record, Visit visit) {
  using Type = std::remove_const_t<Record>;
  if constexpr (std::is_same_v<Type, Report>) {
    visit("kind", record.kind);
    visit("message", record.message);
    visit("blame", record.blame);
    visit("related", record.related);
    visit("facts", record.facts);
    visit("notes", record.notes);
    visit("help", record.help);
    visit("losses", record.losses);
    visit("samples", record.samples);
    visit("remote", record.remote);
  } else {
    visit("file", record.file);
    visit("line", record.line);
    visit("function", record.function);
  }
  if constexpr (std::is_base_of_v<Place, Type>) {
    visit("module", record.module);
    visit("label", record.label);
    visit("source", record.source);
    visit("column", record.column);
    visit("end_column", record.end_column);
  }
  if constexpr (std::is_same_v<Type, Blame>) {
    visit("op", record.op);
    visit("phase", record.phase);
    visit("step", record.step);
    visit("rank", record.rank);
    visit("stack", record.stack);
    visit("hidden_frames", record.hidden_frames);
  }
}

template <class T>
concept Optional = requires(T value) { value.has_value(); };
template <class T>
concept List = !std::is_same_v<T, std::string> && requires(T value) { value.emplace_back(); };

template <class T>
py::object write(const T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    return from_utf8(value);
  } else if constexpr (std::is_same_v<T, double>) {
    return std::isfinite(value) ? py::object(py::float_(value))
                                : py::str(detail::number_text(value));
  } else if constexpr (std::is_integral_v<T>) {
    return py::cast(value);
  } else if constexpr (Optional<T>) {
    return value ? write(*value) : py::none();
  } else if constexpr (List<T>) {
    py::list items;
    for (const auto& item : value) items.append(write(item));
    return items;
  } else {
    py::dict fields;
    if constexpr (std::is_same_v<T, Report>) fields["version"] = kVersion;
    each_field(value, [&](const char* name, const auto& field) { fields[name] = write(field); });
    return fields;
  }
}

void require(bool holds, const std::string& path, std::string_view expected) {
  if (!holds) throw py::value_error(fmt::format("{} must be {}", path, expected));
}

template <class T>
void read(py::handle data, const std::string& path, T& into) {
  if constexpr (std::is_same_v<T, std::string>) {
    require(py::isinstance<py::str>(data), path, "a string");
    into = to_utf8(data);
  } else if constexpr (std::is_same_v<T, double>) {
    PyObject* number = PyNumber_Float(data.ptr());  // Also reads "NaN" and "+inf".
    if (number == nullptr) PyErr_Clear();
    require(number != nullptr, path, "a number");
    into = py::reinterpret_steal<py::float_>(number);
  } else if constexpr (std::is_integral_v<T>) {
    py::detail::make_caster<T> caster{};
    require(caster.load(data, false), path,
            std::is_same_v<T, bool> ? "true or false" : "an integer");
    into = static_cast<T>(caster);
  } else if constexpr (Optional<T>) {
    if (!data.is_none()) read(data, path, into.emplace());
  } else if constexpr (List<T>) {
    require(py::isinstance<py::list>(data), path, "a list");
    const auto items = py::reinterpret_borrow<py::list>(data);
    const auto count = static_cast<py::ssize_t>(items.size());
    for (py::ssize_t i = 0; i < std::min(count, kMaxItems); ++i) {
      read(items[static_cast<std::size_t>(i)], fmt::format("{}[{}]", path, i), into.emplace_back());
    }
  } else {
    require(py::isinstance<py::dict>(data), path, "an object");
    each_field(into, [&](const char* name, auto& field) {
      PyObject* value = PyDict_GetItemString(data.ptr(), name);
      if (value != nullptr && value != Py_None) read(value, path + "." + name, field);
    });
  }
}

}  // namespace

py::dict to_dict(const Report& report) {
  return write(report);
}

Report from_dict(py::handle data) {
  Report report;
  read(data, "report", report);
  return report;
}

}  // namespace torchblame::python
