#include "anomaly/record/arguments.h"

#include <algorithm>
#include <string>

namespace torchblame::detail {
namespace {

using ArgumentKind = ArgumentRecord::Kind;

c10::Scalar scalar_of(const ArgumentRecord& record) {
  if (record.kind == ArgumentKind::Double) return std::bit_cast<double>(record.bits);
  return record.kind == ArgumentKind::Bool ? c10::Scalar(record.bits != 0)
                                           : c10::Scalar(record.bits);
}

template <class Item>
c10::IValue boxed_list(std::span<const ArgumentRecord> items) {
  c10::List<Item> list;
  for (const ArgumentRecord& item : items) {
    if constexpr (std::is_same_v<Item, c10::Scalar>) {
      list.push_back(scalar_of(item));
    } else {
      list.push_back(scalar_of(item).to<Item>());
    }
  }
  return list;
}

c10::IValue boxed(const ArgumentRecord& record) {
  if (record.kind < ArgumentKind::Ints) return scalar_of(record);
  const std::span items(&record + 1, static_cast<std::size_t>(record.bits));
  if (record.kind == ArgumentKind::Ints) return boxed_list<std::int64_t>(items);
  if (record.kind == ArgumentKind::Doubles) return boxed_list<double>(items);
  if (record.kind == ArgumentKind::Bools) return boxed_list<bool>(items);
  if (record.kind == ArgumentKind::Numbers) return boxed_list<c10::Scalar>(items);
  std::string text;
  for (const ArgumentRecord& item : items) text += static_cast<char>(item.bits);
  return text;
}

}  // namespace

bool holds_tensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type->containedTypes(), holds_tensors);
}

void Arguments::add_boxed(std::size_t position, const c10::IValue& value) {
  if (value.isInt()) return add(position, value.toInt());
  if (value.isDouble()) return add(position, value.toDouble());
  if (value.isBool()) return add(position, value.toBool());
  // An object such as a process group must not be kept alive.
  if (value.isNone() || value.isTensor() || value.isObject() || value.isGenerator()) return;
  if (value.isString()) return add(position, value.toStringView());
  if (value.isList()) {
    const c10::TypePtr type = value.toList().elementType();
    if (holds_tensors(type)) return add(position, std::ssize(value.toListRef()));
    constexpr std::array kKinds{std::pair(c10::TypeKind::IntType, Kind::Ints),
                                std::pair(c10::TypeKind::FloatType, Kind::Doubles),
                                std::pair(c10::TypeKind::BoolType, Kind::Bools),
                                std::pair(c10::TypeKind::NumberType, Kind::Numbers)};
    for (const auto& [item, list] : kKinds) {
      if (type->kind() == item) return add_list(position, list, value.toListRef());
    }
  }
  others.emplace_back(position, value);
}

std::optional<double> number_at(std::span<const ArgumentRecord> records, std::size_t position) {
  const auto found = std::ranges::find(records, position, &ArgumentRecord::position);
  if (found == records.end() || found->kind >= ArgumentKind::Ints) return std::nullopt;
  return scalar_of(*found).toDouble();
}

std::optional<double> number_named(const OpRecord& record, std::string_view name) {
  const auto& all = record.op->arguments;
  return number_at(record.arguments(),
                   std::ranges::find(all, name, &ArgumentInfo::name) - all.begin());
}

std::vector<c10::IValue> boxed_arguments(std::span<const ArgumentRecord> records,
                                         std::size_t count) {
  std::vector<c10::IValue> values(count);
  for (const ArgumentRecord& record : records) {
    if (record.position < count) values[record.position] = boxed(record);
  }
  return values;
}

}  // namespace torchblame::detail
