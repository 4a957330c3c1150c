#pragma once

#include <array>
#include <cctype>
#include <cstddef>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

// Lets the records of a report be written as plain data and read back, with no second list of them.

/// Names all the fields of a struct, in order. Leaving one out does not compile.
#define TORCHBLAME_FIELDS(...)                                  \
  static constexpr std::string_view kFieldNames = #__VA_ARGS__; \
  static auto fields(auto& record) {                            \
    auto& [__VA_ARGS__] = record;                               \
    return std::tie(__VA_ARGS__);                               \
  }

namespace torchblame::detail {

/// Calls `visit(name, field)` for each field of a record that has `TORCHBLAME_FIELDS`.
template <class Record, class Visit>
void each_field(Record& record, Visit visit) {
  std::string_view names = Record::kFieldNames;
  const auto next_name = [&] {
    names.remove_prefix(names.find_first_not_of(", "));
    const std::string_view name = names.substr(0, names.find(','));
    names.remove_prefix(name.size());
    return std::string(name);
  };
  std::apply([&](auto&... field) { (visit(next_name(), field), ...); }, Record::fields(record));
}

// The compiler spells the enumerator in this function's signature, or a cast if there is none.
template <auto Value>
constexpr std::string_view spelling_of() {
  std::string_view text = __PRETTY_FUNCTION__;
  text.remove_prefix(text.find("Value = "));
  text = text.substr(0, text.find_first_of(";]"));
  return text.find('(') == std::string_view::npos ? text.substr(text.rfind(':') + 1) : "";
}

/// The names of an enum's values in order and in snake case: "no_graph" for `NoGraph`.
template <class Enum>
std::vector<std::string> enum_names() {
  constexpr std::size_t kMaxValues = 64;
  constexpr auto kSpellings = []<std::size_t... Index>(std::index_sequence<Index...>) {
    return std::array{spelling_of<static_cast<Enum>(Index)>()...};
  }(std::make_index_sequence<kMaxValues + 1>());
  static_assert(!kSpellings.front().empty() && kSpellings.back().empty());
  std::vector<std::string> names;
  for (const std::string_view spelling : kSpellings) {
    if (spelling.empty()) break;
    std::string& name = names.emplace_back();
    for (const unsigned char letter : spelling) {
      if (std::isupper(letter) != 0 && !name.empty()) name += '_';
      name += static_cast<char>(std::tolower(letter));
    }
  }
  return names;
}

template <class Enum>
std::string enum_name(Enum value) {
  return enum_names<Enum>().at(static_cast<std::size_t>(value));
}

}  // namespace torchblame::detail
