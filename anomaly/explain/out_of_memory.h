#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "anomaly/explain/memory_accounts.h"
#include "exceptions/report/diagnosis.h"

namespace torchblame::detail {

/// Where some tensors of a holding were made, and how many bytes they stand for.
struct MadeAt {
  Stack stack;
  std::int64_t bytes = 0;
};

/// What only the program's objects and its source can tell of a holding.
class HoldingNames {
 public:
  virtual ~HoldingNames() = default;

  /// An example is "trainer.history['loss']".
  virtual std::string name_of(std::size_t holding) = 0;

  struct Store {
    Stack line;
    bool is_cache = false;
  };
  /// The line that stores into a holding. The `origins` of its tensors decide among several.
  virtual std::optional<Store> store_into(std::size_t holding, std::span<const MadeAt> origins) = 0;

  /// These two count the frames of the failing stack as far as a line, and give 0 if there is none.
  /// The first line is about to assign to a holding, and the second is in a comprehension.
  virtual std::size_t frames_to_assignment(std::size_t holding) = 0;
  virtual std::size_t frames_to_comprehension() = 0;
};

struct OutOfMemory {
  std::string type;
  Shortage shortage;
  std::string message;
  Stack stack;
  bool in_backward = false;
  bool is_search_short = false;  ///< The search for holdings has run out of memory itself.
  std::map<std::string, std::int64_t> earlier_holders;
};

/// Fills a diagnosis that has only been started. For a process in which nothing has failed, this
/// keeps the GIL until it has read the graphs.
void explain_out_of_memory(Diagnosis& diagnosis, const OutOfMemory& error,
                           std::span<const StateTensor> model, std::span<const Holding> holdings,
                           HoldingNames& names, TimeLimit& limit);

}  // namespace torchblame::detail
