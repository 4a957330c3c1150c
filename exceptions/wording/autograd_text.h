#pragma once

#include <string>

#include "exceptions/wording/draft.h"

namespace torchblame::detail {

/// These word the reports of the kinds `inplace`, `freed_graph` and `no_graph`.
void word_inplace(Draft& draft, const Diagnosis& diagnosis);
void word_freed_graph(Draft& draft, const Diagnosis& diagnosis);
void word_no_graph(Draft& draft, const Diagnosis& diagnosis);

std::string cut_label(const CutFacts& cut);
std::string cut_help(const CutFacts& cut);

}  // namespace torchblame::detail
