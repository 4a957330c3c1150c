#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "anomaly/base/batch.h"
#include "anomaly/stacks/trace.h"
#include "exceptions/report/diagnosis.h"

namespace torchblame::detail {

/// The names of a module's class and of its bases, by which its methods are known on a stack.
using Classes = std::vector<std::string>;

/// What a detector may ask about the program's objects and its source. Only a suspicion leads to a
/// question, so an answer may be slow. This base class knows nothing, and so confirms none.
class Program {
 public:
  virtual ~Program() = default;

  /// The next three follow the value that the innermost line of `from` computes, by the names in
  /// the source. This one asks whether it goes into what the innermost line of `to` computes.
  virtual bool may_reach(Frames /*from*/, Frames /*to*/) { return false; }
  /// This one asks whether the program tests it for these kinds, and has no answer without source.
  virtual std::optional<bool> tests_value(Frames /*from*/, Kinds /*kinds*/) { return {}; }
  virtual bool may_be_stepped(Frames /*from*/) { return true; }
  /// True if a function that is running now has code that replaces NaNs.
  virtual bool may_mend_weights() { return true; }
  /// True if the project's settings silence findings of this code in this file.
  virtual bool silences(const std::string& /*code*/, const std::string& /*file*/) { return false; }

  /// A weight of a module in training, which lies in a container that torch does not look into.
  struct Hiding {
    const void* storage;
    std::string name;
    std::string holder;
    std::string holder_type;
    Classes owner;
  };
  virtual std::vector<Hiding> hidden_among(const std::vector<const void*>& /*storages*/) {
    return {};
  }
  /// The storages of the weights of all optimizers, including those that have not stepped yet.
  virtual std::vector<const void*> optimised_storages() { return {}; }

  struct Construction {
    Trace trace;
    std::uint64_t tick = 0;
    Classes root;  ///< These are of the outermost module that owns the weight.
  };
  /// Where the module that owns a weight was built.
  virtual std::optional<Construction> construction_of(const void* /*storage*/) { return {}; }

  /// An assignment has put these weights where some of an optimizer's were.
  struct Replacement {
    Trace trace;
    std::vector<at::Tensor> weights;
  };
  virtual std::vector<Replacement> replacements() { return {}; }

  struct Wrapper {
    std::int64_t ranks = 0;
    Classes wrapped;
  };
  /// The `DistributedDataParallel` around a weight.
  virtual std::optional<Wrapper> wrapper_of(const void* /*storage*/) { return {}; }

  struct Replica {
    std::string group;
    std::array<std::int64_t, 2> first_ranks;
    std::vector<at::Tensor> weights;
  };
  /// Some weights of the `DistributedDataParallel` wrappers that an optimizer with these storages
  /// trains. They are the same weights on all ranks.
  virtual std::optional<Replica> replica(std::span<const void* const> /*storages*/,
                                         std::size_t /*most_weights*/) {
    return {};
  }

  /// What only the program's objects show, such as the modes of modules. `weights` are those of an
  /// optimizer that is about to step and that did so last at a tick, and are none as a scope ends.
  struct Occasion {
    std::span<const at::Tensor> weights;
    std::uint64_t stepped_at = 0;
    const Batch* batch = nullptr;
  };
  virtual std::vector<Diagnosis> own_findings(const Occasion& /*occasion*/) { return {}; }

  /// That question is asked only while this is set.
  std::atomic<bool> has_suspicion{false};
};

Program& program();
void set_program(Program* replacement);

}  // namespace torchblame::detail
