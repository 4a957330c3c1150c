#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "anomaly/ops/check_info.h"

// Reads a predicate's signature, and writes the kernel around it.

namespace torchblame::detail {

class PredicateSource {
 public:
  /// The last function in `text` is the test. Throws a ValueError if there is none.
  PredicateSource(std::string text, std::vector<Keyword> defaults);

  const std::string& name() const { return name_; }
  const std::vector<Keyword>& defaults() const { return defaults_; }
  /// The parameters that are no keywords, in order.
  const std::vector<std::string>& tensor_names() const { return tensor_names_; }
  /// How many of those have no default of their own in C++.
  std::size_t required_tensors() const { return required_tensors_; }

  /// A whole program for operands of these types, whose common type is `promoted`. It defines
  /// `torchblame_predicate` for the device or, with TORCHBLAME_ON_HOST, for the host.
  std::string program(std::span<const c10::ScalarType> types, c10::ScalarType promoted) const;

  /// The text with line numbers.
  std::string listing() const;

 private:
  struct Parameter {
    std::string name;
    bool has_template_type;
    int keyword;  ///< Its index among the defaults, or -1.
  };

  const char* computing_type(c10::ScalarType promoted) const;

  std::string text_;
  std::vector<Keyword> defaults_;
  std::string name_;
  bool is_template_ = false;
  std::vector<Parameter> parameters_;
  std::vector<std::string> tensor_names_;
  std::size_t required_tensors_ = 0;
};

}  // namespace torchblame::detail
