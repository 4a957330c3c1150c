#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "exceptions/report/fields.h"

// What is known when memory has run out, and the rule that finds the cause from it.
namespace torchblame::detail {

/// The allocator's own figures for a GPU at the moment of the failure, in bytes.
struct DeviceMemory {
  std::int64_t capacity = 0;
  std::int64_t free = 0;
  std::int64_t allocated = 0;
  std::int64_t cached = 0;  ///< torch has reserved this, and no tensor uses it.
  /// The figure counts what torch's allocator does not manage.
  std::optional<std::int64_t> of_process;
  std::optional<std::int64_t> allowed;  ///< The program has limited its allocator to this.
  TORCHBLAME_FIELDS(capacity, free, allocated, cached, of_process, allowed)

  std::int64_t outside_torch() const;
};

/// An allocation that has failed, or a process that keeps growing.
struct Shortage {
  std::string device = "cpu";  ///< The name has no index if the error does not give one.
  std::optional<std::int64_t> request;
  std::optional<DeviceMemory> on_device;
  std::optional<std::int64_t> resident;  ///< The process has this much of the host's memory.
  bool in_backward = false;
  bool has_failed = true;
  std::optional<std::int64_t> limit;  ///< The container or the machine has this much.
  std::optional<std::int64_t> left;   ///< Of that, this much is still free.
  /// The process has grown by this much since the previous search, or else since it warmed up.
  std::optional<std::int64_t> growth;
  TORCHBLAME_FIELDS(device, request, on_device, resident, in_backward, has_failed, limit, left,
                    growth)

  /// The most that all tensors together can have.
  std::optional<std::int64_t> in_use() const;
};

/// What an exception of this type and message says, if it tells of a failed allocation.
std::optional<Shortage> shortage_in(std::string_view type, std::string_view message);

enum class HolderKind : std::uint8_t {
  Parameters,
  Gradients,
  OptimizerState,
  Buffers,
  Container,
  Chain,        ///< The holder is one tensor, whose graph has used the same weight many times.
  Tensor,       ///< The holder is any other one tensor or array.
  Activations,  ///< These are what the nodes of one line have saved for backward.
  Freed,        ///< These were alive at the failure, and have been freed since.
};

/// One row of the table of where the memory is. Each storage counts in one row only.
struct Holder {
  HolderKind kind = HolderKind::Tensor;
  std::int64_t bytes = 0;
  std::string name;        ///< For activations it is a module's.
  std::int64_t alike = 0;  ///< The row also stands for this many whose names differ by a number.
  std::int64_t tensors = 0;
  std::int64_t arrays = 0;
  std::int64_t graph_bytes = 0;  ///< This part of `bytes` has been saved by their graphs.
  std::int64_t shown_bytes = 0;  ///< The tensors' own elements take this much.
  std::int64_t weight_uses = 0;  ///< No weight has been used more often in those graphs.
  std::vector<std::int64_t> shape;
  std::string file;  ///< These two are the line of activations, if that is known.
  int line = 0;
  std::int64_t earlier_bytes = 0;  ///< The previous search has found this much under the same name.
  TORCHBLAME_FIELDS(kind, bytes, name, alike, tensors, arrays, graph_bytes, shown_bytes,
                    weight_uses, shape, file, line, earlier_bytes)

  bool is_model() const { return kind <= HolderKind::Buffers; }
  /// True if it is made of views that show only a small part of what they keep alive.
  bool has_small_views() const;
};

enum class MemoryCause : std::uint8_t {
  Container,
  Chain,
  GiantRequest,
  GiantTensor,
  Activations,
  Model,
  Fragmentation,
  OutsideTorch,
  Unknown,
  Freed,
};

/// What the blamed line has to do with the largest holder.
enum class MemoryLine : std::uint8_t {
  Request,
  Filler,
  Cache,
  Maker,
  Saver,
  Replacer,  ///< The line is running, and will assign to the holder when it has finished.
  Gatherer,  ///< The line is a comprehension that has not finished.
};

struct MemoryFacts {
  Shortage shortage;
  std::vector<Holder> holders;  ///< These are the largest, and the first is larger than the rest.
  std::int64_t found = 0;       ///< This and the two below count all holders.
  std::int64_t model = 0;
  std::int64_t activations = 0;
  MemoryCause cause = MemoryCause::Unknown;
  std::optional<std::size_t> culprit;  ///< The cause lies with this one of the holders.
  MemoryLine line = MemoryLine::Request;
  std::optional<double> cut_off_after;  ///< The search was given up after this many seconds.
  bool has_run_out_itself = false;      ///< The search was given up for lack of memory.
  TORCHBLAME_FIELDS(shortage, holders, found, model, activations, cause, culprit, line,
                    cut_off_after, has_run_out_itself)
};

/// Sets `cause` and `culprit` from the other fields.
void find_memory_cause(MemoryFacts& facts);

}  // namespace torchblame::detail
