#include "anomaly/base/own_errors.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>

namespace torchblame::detail {
namespace {

std::atomic<std::int64_t> own_errors{0};
std::array<char, 512> first_error{};

// The line is put together on the stack, as the error may be that memory has run out.
void print_own_error(std::FILE* file, const char* format, std::string_view where,
                     std::string_view what) {
  std::array<char, 2048> line{};
  std::snprintf(line.data(), line.size(), format, static_cast<int>(where.size()), where.data(),
                static_cast<int>(what.size()), what.data());
  std::ranges::replace(line, '\n', ' ');
  std::fprintf(file, "%s\n", line.data());
}

}  // namespace

void count_own_error(std::string_view where, std::string_view what) noexcept {
  if (own_errors++ == 0) {
    std::snprintf(first_error.data(), first_error.size(), "%.*s: %.*s",
                  static_cast<int>(where.size()), where.data(), static_cast<int>(what.size()),
                  what.data());
  }
  const char* path = std::getenv("TORCHBLAME_OWN_ERRORS");
  std::FILE* file = path == nullptr ? nullptr : std::fopen(path, "ae");
  if (file == nullptr) return;
  print_own_error(file, "%.*s: %.*s", where, what);
  std::fclose(file);
}

// This does not go through torch's warnings, which a program can turn into errors.
void announce_own_error(std::string_view where, std::string_view what) noexcept {
  static std::atomic<bool> has_announced{false};
  count_own_error(where, what);
  if (has_announced.exchange(true)) return;
  print_own_error(stderr,
                  "torchblame could not observe %.*s, so its reports may be incomplete: %.*s",
                  where, what.substr(0, what.find('\n')));
}

std::int64_t own_error_count() {
  return own_errors;
}

std::string first_own_error() {
  return first_error.data();
}

}  // namespace torchblame::detail
