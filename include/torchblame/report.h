#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace torchblame {

namespace detail {
struct Diagnosis;
}

/// One call on the way to the blamed line.
struct Frame {
  std::string file;
  int line = 0;
  std::string function;
};

/// A line of the user's program. What is unknown is empty.
struct Place {
  std::string label;
  std::optional<std::string> file;
  std::optional<int> line;
  std::optional<std::string> function;
  /// Dotted name of the innermost module being called; the root is "".
  std::optional<std::string> module;
  /// The text of the line, kept so that a stored report reads the same on any machine.
  std::optional<std::string> source;
  /// The expression within `source`, in UTF-8 bytes from 0, with the end excluded.
  std::optional<int> column;
  std::optional<int> end_column;
};

/// The line to fix.
struct Blame : Place {
  std::optional<std::string> op;
  /// "forward", "backward" or "optimizer".
  std::optional<std::string> phase;
  std::optional<std::int64_t> step;
  std::optional<std::int64_t> rank;
  /// Outermost first, without the frames of torch, torchblame and the standard library.
  std::vector<Frame> stack;
  int hidden_frames = 0;
};

/// What went wrong and where. Text and JSON are both rendered from this record.
struct Report {
  std::string kind;
  std::string message;
  Blame blame;
  std::vector<Place> related;
  /// About the tensors at the blamed line.
  std::vector<std::string> facts;
  /// About the run as a whole.
  std::vector<std::string> notes;
  std::vector<std::string> help;
  /// The latest losses, oldest first.
  std::vector<double> losses;
  /// Dataset indices of the samples involved.
  std::vector<std::string> samples;
  /// The fault came from another rank, so no line of this one is blamed.
  bool remote = false;
  /// The sentences above were made from this record, whose type is private.
  std::shared_ptr<const detail::Diagnosis> diagnosis;
  /// What the losses show, in words.
  std::string trend;
  /// A finding has a stable code, such as "unregistered-parameter".
  std::optional<std::string> code;
};

/// The report as text. Control characters in the user's strings are escaped.
std::string to_string(const Report& report, bool colour = false);

}  // namespace torchblame
