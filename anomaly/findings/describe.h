#pragma once

#include <span>

#include "anomaly/findings/detector.h"
#include "anomaly/findings/program.h"

// Fills in the diagnosis of a finding.
namespace torchblame::detail {

inline constexpr std::size_t kMaxNamedWeights = 32;

/// A finding that blames the innermost line of `stack`. The names of the weights are looked up.
Diagnosis start_finding(FindingFacts facts, Frames stack, std::span<const WeightPtr> weights = {});

/// Adds the line at which the fault takes effect, unless that is the blamed one.
void relate_effect(Diagnosis& finding, const Trace& line);

/// Adds the facts of the value at which a graph was cut.
void add_cut(Diagnosis& finding, const Value& cut);

/// Resolves a trace without the names of modules, which may take a search.
inline Stack lines_of(const Trace& trace) {
  return trace.resolve(Naming::LinesOnly);
}

bool is_method_of(const StackFrame& frame, const Classes& classes);

/// The frames outside the first one that `matches`, or all if none does.
template <class Matches>
Frames outside(Frames stack, Matches matches) {
  return {stack.begin(), std::ranges::find_if(stack, matches)};
}

/// Where a weight was made. Without its module's construction, only the innermost line is known.
std::optional<Program::Construction> birth_of(const Weight& weight);

/// The weights get no gradient because of a cut that has its finding already.
void excuse_starving(std::span<const WeightPtr> weights);

/// Puts weights in the order in which they were first seen.
void sort_weights(std::vector<WeightPtr>& weights);

}  // namespace torchblame::detail
