#include "exceptions/torch_messages.h"

#include <cctype>
#include <charconv>
#include <string>
#include <utility>

#include "exceptions/text.h"

namespace torchblame::detail {
namespace {

std::optional<std::uint32_t> number_after(std::string_view text, std::string_view lead) {
  const auto at = text.find(lead);
  if (at == std::string_view::npos) return std::nullopt;
  text.remove_prefix(at + lead.size());
  std::uint32_t number = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), number);
  return parsed.ec == std::errc() ? std::optional(number) : std::nullopt;
}

}  // namespace

bool mentions_non_finite(std::string_view message) {
  std::string word;
  for (const char letter : std::string(message) + " ") {
    if (std::isalpha(static_cast<unsigned char>(letter)) != 0) {
      word += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    } else if (is_one_of(std::exchange(word, {}), {"nan", "nans", "inf", "infinity", "finite"})) {
      return true;
    }
  }
  return false;
}

bool is_about_values(std::string_view message) {
  return mentions_non_finite(message) ||
         contains_any(message, {"between 0 and 1", "p_in", "<= p", "std >= 0", "Poisson rate",
                                "probability", "positive-definite", "failed to converge"});
}

bool is_about_broadcasting(std::string_view message) {
  return contains_any(message, {"must match the size", "broadcast"});
}

bool is_about_devices(std::string_view message) {
  return contains_any(message, {"device", "should be the same"});
}

bool is_about_dtypes(std::string_view message) {
  return contains(message, "type");
}

bool tells_of_stopped_peer(std::string_view message) {
  return contains_any(message, {"gloo", "NCCL"}) &&
         contains_any(message, {"by peer", "Connection closed", "remote process exited"});
}

bool tells_of_freed_graph(std::string_view message) {
  return contains(message, "through the graph a second time");
}

std::optional<Versions> versions_in(std::string_view message) {
  const auto found = number_after(message, "is at version ");
  const auto expected = number_after(message, "expected version ");
  return found && expected ? std::optional(Versions{*found, *expected}) : std::nullopt;
}

}  // namespace torchblame::detail
