#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "anomaly/nonfinite/marks.h"

// The rule that decides who is to blame for a non-finite value. It sees only regions and flags, so
// it can be applied at once, or over the journal after the fact.

namespace torchblame::detail {

struct Input {
  Region region;
  /// What it holds. Unknown if it was overwritten or is too large to read: its marks then speak.
  std::optional<Kinds> kinds;
};

struct Output {
  Region region;
  Kinds kinds = 0;
  bool in_place = false;
};

/// One result of an op, with the operands that it depends on.
struct Event {
  const OpInfo* op;
  std::span<const Input> inputs;
  Output output;
  Kinds literals = 0;    ///< Among the op's number arguments.
  bool narrows = false;  ///< The result's dtype has a smaller range than an operand's.
  bool excused = false;  ///< Inside `ignore`.
  /// These stand in for the rule where its inputs are not known.
  const Origins* presumed = nullptr;
};

/// What the rule asks for only when a value is born.
class Probe {
 public:
  virtual ~Probe() = default;
  virtual Context context() = 0;
  /// What each input holds at a position where the result is `kind` and no input is. Empty if
  /// there is none, or if positions do not correspond.
  virtual std::optional<std::vector<Kinds>> witness(NonFinite kind) = 0;
  /// False if the result is known to be `kind` only at positions where this input is not.
  virtual bool may_pass_on(std::size_t /*input*/, NonFinite /*kind*/) { return true; }
  /// With the values at the latest witness. Large tensors are measured only if `thorough`.
  virtual OpFacts facts(bool thorough) = 0;
  virtual TensorFacts input_facts(std::size_t input, bool thorough) = 0;
  /// The birth of an unmarked value in an input, if code that runs no ops is known to have made it.
  virtual OriginPtr maker_of(std::size_t input, NonFinite kind) = 0;
  virtual std::shared_ptr<const WeakView> written_parameter() = 0;
};

/// Finds the origin of each kind in the event's output, and marks the output with them.
Origins attribute(const Event& event, Probe& probe);

/// The origins of `kinds` in a region that something reads. Unmarked ones arrive here.
Origins origins_on_arrival(const Region& region, Kinds kinds, const OpInfo& reader, Probe& probe);

}  // namespace torchblame::detail
