#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "anomaly/nonfinite/deferred/entry.h"
#include "anomaly/nonfinite/marks.h"

namespace torchblame::detail {

struct BadTensor {
  std::size_t index;  ///< Among the tensors inspected.
  at::Tensor
      part;  ///< This plain tensor holds the values. It is undefined if they have been freed.
  Kinds kinds;
  Origins origins;
};

struct Inspection {
  std::vector<BadTensor> bad;
  std::vector<std::optional<double>> scalars;  ///< The value of each tensor with one element.
  std::size_t unreadable = 0;

  /// The bad with the likeliest culprit among those from `first` up to `last`, or null.
  const BadTensor* worst(std::size_t first = 0, std::size_t last = SIZE_MAX) const;
};

/// What a report calls the reader of the tensors that a backward call inspects.
const OpInfo& backward_reader();

/// A search for non-finite values in tensors of any kind, on any device. It keeps no tensor alive,
/// and need not wait for a GPU until its result is wanted.
class PendingInspection {
 public:
  PendingInspection(std::span<const at::Tensor> tensors, const OpInfo& reader,
                    Purpose purpose = Purpose::Harm);

  bool is_waiting_for_device() const { return has_tickets_ && !answers_->are_in; }
  /// Waits once, if it must.
  Inspection finish();

 private:
  void note(std::size_t index, const at::Tensor& part, std::int64_t size, const Scanned& found,
            Origins origins);
  void scan_elsewhere(std::span<const at::Tensor> parts, std::span<const std::size_t> indices);

  const OpInfo& reader_;
  Inspection inspection_;
  std::shared_ptr<const Answers> answers_;
  std::vector<std::pair<std::size_t, WeakView>> in_journal_;  // There is one for each answer.
  bool has_tickets_ = false;
};

inline Inspection inspect(std::span<const at::Tensor> tensors, const OpInfo& reader) {
  return PendingInspection(tensors, reader).finish();
}

/// The bad values that living storages hold, whenever the ops that made them are scanned. Unless
/// this `may_wait` for a GPU, it has only those that are known already.
std::vector<LivingValue> living_values(bool may_wait = true);

/// The origins of the computed NaNs among those, likeliest first.
std::vector<OriginPtr> living_nans(bool may_wait);

}  // namespace torchblame::detail
