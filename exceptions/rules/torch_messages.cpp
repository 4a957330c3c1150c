#include "exceptions/rules/torch_messages.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <cctype>
#include <charconv>
#include <string>
#include <utility>
#include <vector>

#include "exceptions/report/text.h"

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

std::vector<std::string> words_of(std::string_view message) {
  std::vector<std::string> words(1);
  for (const unsigned char letter : message) {
    if (std::isalnum(letter) != 0 || letter == '_') {
      words.back() += static_cast<char>(std::tolower(letter));
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  }
  return words;
}

// This turns "cpudoubletype" and "doubletensor" into "double".
std::string_view bare_type(std::string_view word) {
  for (const std::string_view prefix : {"cpu", "cuda"}) {
    if (word.starts_with(prefix)) word.remove_prefix(prefix.size());
  }
  for (const std::string_view suffix : {"type", "tensor"}) {
    if (word.ends_with(suffix)) word.remove_suffix(suffix.size());
  }
  return word;
}

constexpr std::array<std::pair<std::string_view, std::string_view>, 14> kSpellings{
    {{"float", "float32"},
     {"double", "float64"},
     {"half", "float16"},
     {"fp16", "float16"},
     {"long", "int64"},
     {"int", "int32"},
     {"short", "int16"},
     {"char", "int8"},
     {"byte", "uint8"},
     {"unsigned", "uint8"},
     {"complexfloat", "complex64"},
     {"complexdouble", "complex128"},
     {"complex", "complex64"},
     {"complex", "complex128"}}};

}  // namespace

bool mentions_non_finite(std::string_view message) {
  return std::ranges::any_of(words_of(message), [](const std::string& word) {
    return is_one_of(word, {"nan", "nans", "inf", "infs", "infinity", "finite", "nanerror"});
  });
}

bool is_about_values(std::string_view message) {
  return mentions_non_finite(message) ||
         contains_any(message, {"between 0 and 1", "p_in", "<= p", "std >= 0", "Poisson rate",
                                "probability", "positive-definite", "failed to converge",
                                "Class values must be", "invalid values"});
}

bool is_about_broadcasting(std::string_view message) {
  return contains_any(message, {"must match the size", "broadcast"});
}

bool is_about_devices(std::string_view message) {
  return contains_any(message, {"device", "should be the same", "Tensor.cpu()"});
}

bool is_about_dtypes(std::string_view message) {
  return contains_any(message, {"type", "not implemented for", "FP16", "complex", "must be long"});
}

WaitEnd wait_end_in(std::string_view message) {
  if (contains_any(message, {"failed to pass monitoredBarrier", "timed out in monitoredBarrier",
                             "collective operation timeout"}))
    return WaitEnd::Timeout;
  if (!contains_any(message, {"gloo", "NCCL"})) return WaitEnd::NotYet;
  if (contains_any(message, {"Timed out waiting", "timeout caused pair closure", "timing out"}))
    return WaitEnd::Timeout;
  return contains_any(message, {"by peer", "Connection closed", "remote process exited"})
             ? WaitEnd::LostPeer
             : WaitEnd::NotYet;
}

bool tells_of_freed_graph(std::string_view message) {
  return contains(message, "through the graph a second time");
}

bool is_about_ranks(std::string_view message) {
  return contains_any(
      message,
      {"number of dimensions", "Dimension out of range", "too many indices", "-dimensional",
       "must be a matrix", "0-dim tensor", "-D tensor", "D tensor", "D input", "D (", "-D (",
       "D or ", "or more dimensions", "at least 2 dimensions", "number of dims"});
}

bool is_about_shapes(std::string_view message) {
  return contains_any(message, {"size", "shape", "scalar outputs", "with more than one value",
                                "only one element", "elements cannot be converted"});
}

bool is_about_inference(std::string_view message) {
  return contains_any(message, {"Inference tensor", "inference tensor"});
}

bool tells_of_unused_input(std::string_view message) {
  return contains(message, "not have been used in the graph");
}

bool mentions(std::string_view message, std::string_view word) {
  return std::ranges::count(words_of(message), words_of(word).front()) > 0;
}

bool mentions_dtype(std::string_view message, std::string_view dtype) {
  return std::ranges::any_of(words_of(message), [&](const std::string& word) {
    const std::string_view bare = bare_type(word);
    return bare == dtype || std::ranges::count(kSpellings, std::pair(bare, dtype)) > 0;
  });
}

bool mentions_shape(std::string_view message, std::span<const std::int64_t> shape) {
  return contains(message, list_text(shape)) ||
         (shape.size() > 1 && contains(message, fmt::format("{}", fmt::join(shape, "x"))));
}

std::optional<Refusal> refusal_in(std::string_view message) {
  if (contains(message, "input is not positive-definite")) return Refusal::NotPositiveDefinite;
  if (contains(message, "matrix is singular")) return Refusal::Singular;
  if (contains(message, "unscale FP16 gradients")) return Refusal::HalfGradients;
  if (contains(message, "No inf checks were recorded for this")) return Refusal::NoGradients;
  // The nodes of torch's own ops have a number at the end of their names.
  if (!contains(message, "CompiledFunction") &&
      contains_any(message, {"Backward returned an invalid gradient",
                             "Backward returned an incorrect number of gradients"}))
    return Refusal::FunctionsGradient;
  return std::nullopt;
}

std::optional<Versions> versions_in(std::string_view message) {
  const auto found = number_after(message, "is at version ");
  const auto expected = number_after(message, "expected version ");
  return found && expected ? std::optional(Versions{*found, *expected}) : std::nullopt;
}

}  // namespace torchblame::detail
