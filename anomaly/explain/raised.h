#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "anomaly/observer/op_failure.h"
#include "exceptions/report/diagnosis.h"

namespace torchblame::detail {

/// What the frontend has read from the frames that an exception has left.
struct FrameFacts {
  std::vector<ModuleCall> modules;
  std::optional<FailedCall> failed_call;
  std::optional<BadSetting> bad_setting;
  std::optional<WrappedKeys> wrapped_keys;
  std::vector<std::string> samples;  ///< A loader was fetching these.
  std::optional<EmptyLoader> empty_loader;
  std::vector<Related> related;  ///< No op has run on these lines.
  std::string message;           ///< This is the start of the exception's own.
  TORCHBLAME_FIELDS(modules, failed_call, bad_setting, wrapped_keys, samples, empty_loader, related,
                    message)
};

/// An exception that torch or the program has raised.
struct Raised {
  std::string type;
  std::string message;
  Stack stack;
  /// Tensors that a check in Python code may have rejected.
  std::vector<at::Tensor> rejected;
  /// What the failing op looked like, for when the observer has not seen it.
  std::optional<OpFailure> reconstructed;
  /// The frontend has seen for itself that the operands of that call disagree in this.
  std::optional<Property> disagreement;
  /// The tensors that the failing expression names.
  std::vector<std::pair<std::string, SeenTensor>> variables;
  std::optional<FrameFacts> frames;
};

}  // namespace torchblame::detail
