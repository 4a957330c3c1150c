#include "anomaly/nonfinite/weight_sizes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "anomaly/base/progress.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/nonfinite/torch_scan.h"
#include "anomaly/tensors/storage_map.h"
#include "anomaly/tensors/weak_view.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxWeights = 4096;
constexpr std::size_t kLatestSamples = 32;
constexpr std::int64_t kWholeBytes = 1024;
constexpr std::int64_t kPieces = 4;
constexpr std::int64_t kPieceBytes = 128;
constexpr float kUnknown = std::numeric_limits<float>::quiet_NaN();

struct SampledWeight {
  void add(const SizeSample& sample) {
    if (count == 0) first = sample;
    latest[count++ % kLatestSamples] = sample;
  }

  SizeHistory history() const {
    SizeHistory samples;
    if (count > kLatestSamples) samples.push_back(first);
    for (std::size_t i = count - std::min(count, kLatestSamples); i < count; ++i)
      samples.push_back(latest[i % kLatestSamples]);
    return samples;
  }

  WeakView view;
  std::size_t order;  // This many were seen before it.
  std::size_t count = 0;
  SizeSample first;
  std::array<SizeSample, kLatestSamples> latest;
};

struct SampledWeights {
  SampledWeight* find(const void* storage) { return by_storage.find(id_of(storage)); }

  // The result is null if there is no room.
  SampledWeight* obtain(const Memory& memory) {
    if (SampledWeight* known = find(memory.region.storage)) {
      // Weights that share one storage are represented by the first.
      return known->view.region().begin == memory.region.begin ? known : nullptr;
    }
    if (by_storage.size() == kMaxWeights) {
      by_storage.count_newcomer();
      return nullptr;
    }
    const WeakView view(memory);
    return &by_storage.obtain(view.storage(), view, seen++);
  }

  StorageMap<SampledWeight> by_storage;
  std::size_t seen = 0;
};

float size_from(const Scan& scan, const Memory& memory) {
  return scan.kinds != 0 || memory.layout.lanes != 1
             ? kUnknown
             : static_cast<float>(decode(memory.type, scan.peak));
}

bool is_on_host(const std::optional<Memory>& memory) {
  return memory && memory->on_cpu() && memory->is_floating();
}

// The largest magnitude in a few pieces of a tensor, since reading all of it would cost too much.
float sampled_size(const std::optional<Memory>& memory) {
  if (!is_on_host(memory) || !memory->region.dense) return kUnknown;
  const Encoding& encoding = *memory->layout.encoding;
  const std::int64_t bytes = memory->region.end - memory->region.begin;
  const std::byte* data = memory->layout.data;
  if (bytes <= kWholeBytes)
    return size_from(scan_dense(data, bytes / encoding.width, encoding), *memory);
  std::array<std::byte, kPieces * kPieceBytes> pieces;
  const std::int64_t gap = bytes / kPieces / kPieceBytes * kPieceBytes;
  for (std::int64_t i = 0; i < kPieces; ++i)
    std::copy_n(data + (i * gap), kPieceBytes, pieces.data() + (i * kPieceBytes));
  return size_from(scan_dense(pieces.data(), std::ssize(pieces) / encoding.width, encoding),
                   *memory);
}

// The result is empty if the device has died.
std::vector<Scanned> peaks_on_device(std::span<const at::Tensor> tensors) {
  std::vector<Scanned> peaks;
  if (tensors.empty() || accelerator().is_capturing(tensors.front().device())) return peaks;
  try {
    accelerator().beside_captures([&] { peaks = scan_with_torch(tensors); });
  } catch (const c10::Error&) {
    peaks.clear();
  }
  return peaks;
}

float size_from(const Scanned& peak) {
  return peak.kinds != 0 ? kUnknown : static_cast<float>(std::abs(peak.first_value));
}

void note_first_sizes_on_device(std::span<const at::Tensor> weights, float rate) {
  const std::vector<Scanned> peaks = peaks_on_device(weights);
  const Locked<SampledWeights> known;
  for (std::size_t i = 0; i < peaks.size(); ++i) {
    if (SampledWeight* weight = known->find(storage_of(weights[i])))
      weight->add({run_progress().backward_calls, size_from(peaks[i]), kUnknown, rate});
  }
}

}  // namespace

void note_sizes(std::span<const at::Tensor> weights, std::span<const at::Tensor> gradients) {
  const std::int64_t call = run_progress().backward_calls;
  const Locked<SampledWeights> known;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const auto memory =
        weights[i].defined() && weights[i].is_cpu() ? memory_of(weights[i]) : std::nullopt;
    if (SampledWeight* weight = is_on_host(memory) ? known->obtain(*memory) : nullptr) {
      weight->add({call, sampled_size(memory),
                   i < gradients.size() ? sampled_size(memory_of(gradients[i])) : kUnknown,
                   kUnknown});
    }
  }
}

void note_rate(std::span<const at::Tensor> weights, double rate) {
  std::vector<at::Tensor> new_on_device;
  {
    const Locked<SampledWeights> known;
    for (const at::Tensor& tensor : weights) {
      if (SampledWeight* weight = known->find(storage_of(tensor))) {
        if (weight->count == 0) continue;
        weight->latest[(weight->count - 1) % kLatestSamples].rate = static_cast<float>(rate);
        if (weight->count == 1) weight->first.rate = static_cast<float>(rate);
      } else if (!tensor.is_cpu()) {
        const auto memory = memory_of(tensor);
        if (memory && memory->is_floating() && known->obtain(*memory) != nullptr)
          new_on_device.push_back(tensor);
      }
    }
  }
  note_first_sizes_on_device(new_on_device, static_cast<float>(rate));
}

void forget_sizes() {
  *Locked<SampledWeights>() = {};
}

void Sizes::add_present(std::size_t position, float size) {
  histories[position].push_back({next_call, size, kUnknown, kUnknown});
}

Sizes sizes_so_far(bool may_wait) {
  std::vector<SampledWeight> weights;
  {
    const Locked<SampledWeights> known;
    known->by_storage.each(
        [&](const WeakStorage&, const SampledWeight& weight) { weights.push_back(weight); });
  }
  std::ranges::sort(weights, {}, &SampledWeight::order);
  Sizes sizes{.next_call = run_progress().backward_calls + 1};
  std::vector<at::Tensor> on_device;
  std::vector<std::size_t> positions;
  for (const SampledWeight& weight : weights) {
    at::Tensor tensor = weight.view.lock();
    if (weight.count == 0 || !memory_of(tensor)) continue;
    sizes.weights.push_back(weight.view);
    sizes.histories.push_back(weight.history());
    if (tensor.is_cpu()) {
      sizes.add_present(sizes.histories.size() - 1, sampled_size(memory_of(tensor)));
      sizes.has_each_step = true;
    } else if (may_wait) {
      on_device.push_back(std::move(tensor));
      positions.push_back(sizes.histories.size() - 1);
    }
  }
  const std::vector<Scanned> peaks = peaks_on_device(on_device);
  for (std::size_t i = 0; i < peaks.size(); ++i)
    sizes.add_present(positions[i], size_from(peaks[i]));
  return sizes;
}

double largest_in(std::span<const at::Tensor> tensors) {
  double largest = 0;
  std::vector<at::Tensor> on_device;
  for (const at::Tensor& tensor : tensors) {
    const auto memory = memory_of(tensor);
    if (is_on_host(memory)) {
      const Scan scan = scan_memory(*memory);
      if (scan.kinds == 0 && memory->layout.lanes == 1)
        largest = std::max(largest, decode(memory->type, scan.peak));
    } else if (memory && memory->is_floating()) {
      on_device.push_back(tensor);
    }
  }
  for (const Scanned& peak : peaks_on_device(on_device))
    largest = std::fmax(largest, size_from(peak));
  return largest;
}

}  // namespace torchblame::detail
