#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <type_traits>

#include "bindings/viewer/strings.h"
#include "exceptions/report/diagnosis.h"
#include "exceptions/report/text.h"
#include "torchblame/report.h"

// Writes records as the plain data of JSON version 1, and reads them back.

namespace torchblame::python::stored {

constexpr int kVersion = 1;
constexpr std::size_t kMaxShownItems = 256;  // No text shows more of a list, so a huge one is cut.

// This lists the fields of the public records, and of those that do not use `TORCHBLAME_FIELDS`.
template <class Record, class Visit>
void each_stored_field(Record& record, Visit visit) {
  using Type = std::remove_const_t<Record>;
  if constexpr (requires { Type::kFieldNames; }) {
    detail::each_field(record, visit);
  } else if constexpr (std::is_same_v<Type, Report>) {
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
    visit("trend", record.trend);
    visit("code", record.code);
  } else if constexpr (std::is_same_v<Type, detail::ModuleCall>) {
    visit("name", record.name);
    visit("class", record.module_class);
    visit("file", record.file);
    visit("line", record.line);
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
  if constexpr (std::is_same_v<Type, detail::Related>) {
    visit("relation", record.relation);
    visit("birth", record.birth);
    visit("offender", record.offender);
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

// A reference to a storage means nothing outside this process.
template <class T>
concept Transient = std::is_same_v<std::remove_cvref_t<T>, detail::WeakStorage>;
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
  } else if constexpr (std::is_enum_v<T>) {
    return py::str(detail::enum_name(value));
  } else if constexpr (Optional<T>) {
    return value ? write(*value) : py::none();
  } else if constexpr (List<T>) {
    py::list items;
    for (const auto& item : value) items.append(write(item));
    return items;
  } else {
    py::dict fields;
    if constexpr (std::is_same_v<T, Report>) fields["version"] = kVersion;
    each_stored_field(value, [&](const std::string& name, const auto& field) {
      if constexpr (!Transient<decltype(field)>) fields[name.c_str()] = write(field);
    });
    return fields;
  }
}

/// A report has its words, and the typed fields that they were made from.
inline py::dict write_report(const Report& report) {
  py::dict data = write(report);
  if (report.diagnosis) data.attr("update")(write(*report.diagnosis));
  return data;
}

inline void require(bool holds, const std::string& path, std::string_view expected) {
  if (!holds) throw py::value_error(fmt::format("{} must be {}", path, expected));
}

/// Stored data may be of a later release and of any length. Our own must have known keys only.
enum class From : std::uint8_t { Storage, OwnCode };

template <class T>
void read(py::handle data, const std::string& path, T& into, From from) {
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
  } else if constexpr (std::is_enum_v<T>) {
    const std::vector<std::string> names = detail::enum_names<T>();
    const auto found = std::ranges::find(names, to_utf8(py::str(data)));
    require(found != names.end(), path, "a known name");
    into = static_cast<T>(found - names.begin());
  } else if constexpr (Optional<T>) {
    if (!data.is_none()) read(data, path, into.emplace(), from);
  } else if constexpr (List<T>) {
    require(py::isinstance<py::list>(data), path, "a list");
    const auto items = py::reinterpret_borrow<py::list>(data);
    for (std::size_t i = 0; i < items.size() && (from == From::OwnCode || i < kMaxShownItems);
         ++i) {
      read(items[i], fmt::format("{}[{}]", path, i), into.emplace_back(), from);
    }
  } else if constexpr (!Transient<T>) {
    require(py::isinstance<py::dict>(data), path, "an object");
    std::set<std::string> names;
    each_stored_field(into, [&](const std::string& name, auto& field) {
      names.insert(name);
      PyObject* value = PyDict_GetItemString(data.ptr(), name.c_str());
      if (value != nullptr && value != Py_None) read(value, path + "." + name, field, from);
    });
    if (from == From::Storage) return;
    if constexpr (std::is_same_v<T, detail::Diagnosis>) {  // Its words may come with it.
      const Report words;
      each_stored_field(words, [&](const std::string& name, const auto&) { names.insert(name); });
      names.insert("version");
    }
    for (const py::handle key : data)
      require(names.contains(to_utf8(key)), path + "." + to_utf8(key), "a known field");
  }
}

/// Reads the fields that every release has, which are enough to render a report.
/// This throws a ValueError that names a field of the wrong type. Unknown fields are passed over.
inline Report read_report(py::handle data) {
  Report report;
  read(data, "report", report, From::Storage);
  return report;
}

}  // namespace torchblame::python::stored
