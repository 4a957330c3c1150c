#pragma once

#include <ATen/core/ivalue.h>

#include <bit>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "anomaly/record/records.h"

namespace torchblame::detail {

/// The arguments of one call that are no tensors, as plain records. A list of tensors counts as its
/// length.
struct Arguments {
  using Kind = ArgumentRecord::Kind;

  template <class T>
  void add(std::size_t position, const T& value) {
    using std::is_same_v;
    if constexpr (is_same_v<T, at::Tensor> || is_same_v<T, at::Generator>) {
      return;
    } else if constexpr (requires { value.has_value(); }) {
      if (value.has_value()) add(position, *value);
    } else if constexpr (is_same_v<T, at::TensorList> || is_same_v<T, at::ITensorListRef> ||
                         is_same_v<T, c10::List<std::optional<at::Tensor>>>) {
      put(position, Kind::Int, static_cast<std::int64_t>(value.size()));
    } else if constexpr (is_same_v<T, c10::IntArrayRef> || is_same_v<T, c10::SymIntArrayRef>) {
      add_list(position, Kind::Ints, value);
    } else if constexpr (is_same_v<T, std::string_view>) {
      add_list(position, Kind::Text, value);
    } else if constexpr (requires { std::tuple_size<T>::value; }) {
      add_list(position, Kind::Bools, value);
    } else if constexpr (is_same_v<T, bool>) {
      put(position, Kind::Bool, value ? 1 : 0);
    } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      put(position, Kind::Int, static_cast<std::int64_t>(value));
    } else if constexpr (is_same_v<T, double>) {
      put(position, Kind::Double, std::bit_cast<std::int64_t>(value));
    } else if constexpr (is_same_v<T, c10::IValue>) {
      add_boxed(position, value);
    } else {
      add_boxed(position, c10::IValue(value));
    }
  }

  c10::SmallVector<ArgumentRecord, 24> records;
  /// These have no plain form, as a complex number has none. Each comes with its position.
  std::vector<std::pair<std::size_t, c10::IValue>> others;

 private:
  void put(std::size_t position, Kind kind, std::int64_t bits) {
    records.push_back({bits, static_cast<std::uint16_t>(position), kind});
  }

  // A list with an item that has no plain form is left out, and so is one that is very long.
  template <class Items>
  void add_list(std::size_t position, Kind kind, const Items& items) {
    constexpr std::size_t kMaxRecords = 16384;
    const std::size_t first = records.size();
    const std::size_t others_before = others.size();
    if (first + items.size() < kMaxRecords) {
      put(position, kind, static_cast<std::int64_t>(items.size()));
      for (const auto& item : items) add(ArgumentRecord::kInList, item);
      if (others.size() == others_before) return;
    }
    records.resize(first);
    others.resize(others_before);
    others.emplace_back(position, c10::IValue());
  }

  void add_boxed(std::size_t position, const c10::IValue& value);
};

bool holds_tensors(const c10::TypePtr& type);

/// The number at a position, if there is one.
std::optional<double> number_at(std::span<const ArgumentRecord> records, std::size_t position);
std::optional<double> number_named(const OpRecord& record, std::string_view name);

/// Makes a value for each of `count` arguments. It is none where there is no record.
std::vector<c10::IValue> boxed_arguments(std::span<const ArgumentRecord> records,
                                         std::size_t count);

}  // namespace torchblame::detail
