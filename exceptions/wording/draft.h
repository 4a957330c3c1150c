#pragma once

#include <string>
#include <vector>

#include "exceptions/report/diagnosis.h"

namespace torchblame::detail {

/// The sentences of a report, while the functions of this folder add to them.
struct Draft {
  std::string message;
  std::string label;  ///< The label stands under the blamed line.
  std::vector<std::string> facts;
  std::vector<std::string> notes;
  std::vector<std::string> help;
};

/// " (step 41)", " (rank 1, step 41)" or nothing.
std::string position_text(const Blame& blame);

/// An example is "train.py:41".
std::string location_text(const Place& place);

/// An example is "after backward call 3, with 2 optimizer steps done".
std::string moment_text(const Moment& moment);

/// Says that the node at fault has no trace, and how to get one.
void word_missing_trace(Draft& draft);

/// An example is "dataset indices 3, 7 and 30 more".
std::string samples_text(std::span<const std::string> samples, std::int64_t unlisted);

/// Says which samples of the dataset are involved. The diagnosis may lack some `unlisted` ones.
void word_samples(Draft& draft, const Diagnosis& diagnosis, std::int64_t unlisted = 0);

}  // namespace torchblame::detail
