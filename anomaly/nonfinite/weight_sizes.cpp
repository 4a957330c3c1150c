#include "anomaly/nonfinite/weight_sizes.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "anomaly/base/progress.h"
#include "anomaly/base/shared_state.h"
#include "anomaly/nonfinite/device_sizes.h"
#include "anomaly/tensors/storage_map.h"
#include "anomaly/tensors/weak_view.h"

namespace torchblame::detail {
namespace {

constexpr std::size_t kMaxWeights = 4096;
constexpr std::size_t kLatestSamples = 32;

struct AwaitedSample {
  std::int64_t call;
  DeviceSize weight;
  DeviceSize gradient;
  float rate = kUnknownSize;
};

struct SampledWeight {
  void add(const SizeSample& sample) {
    if (count == 0) first = sample;
    latest[count++ % kLatestSamples] = sample;
  }

  void set_rate(float rate) {
    if (awaited) {
      awaited->rate = rate;
    } else if (count > 0) {
      latest[(count - 1) % kLatestSamples].rate = rate;
      if (count == 1) first.rate = rate;
    }
  }

  void add_if_arrived() {
    if (!awaited) return;
    const auto weight = awaited->weight.read();
    const auto gradient = awaited->gradient.read();
    if (!weight || !gradient) return;
    add({awaited->call, *weight, *gradient, awaited->rate});
    awaited.reset();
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
  std::optional<AwaitedSample> awaited;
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
             ? kUnknownSize
             : static_cast<float>(decode(memory.type, scan.peak));
}

bool is_on_host(const std::optional<Memory>& memory) {
  return memory && memory->on_cpu() && memory->is_floating();
}

float sampled_size(const std::optional<Memory>& memory) {
  if (!is_on_host(memory) || !memory->region.dense) return kUnknownSize;
  const auto bytes = static_cast<std::size_t>(memory->region.end - memory->region.begin);
  return size_from(scan_sample({memory->layout.data, bytes}, *memory->layout.encoding), *memory);
}

void set_rates(std::span<const at::Tensor> weights, float rate) {
  const Locked<SampledWeights> known;
  for (const at::Tensor& tensor : weights) {
    if (SampledWeight* weight = known->find(storage_of(tensor))) weight->set_rate(rate);
  }
}

std::vector<at::Tensor> shards_of(std::span<const at::Tensor> weights) {
  std::vector<at::Tensor> shards;
  for (const at::Tensor& weight : weights) {
    if (!weight.key_set().has(c10::DispatchKey::Python) || memory_of(weight)) continue;
    if (std::vector<at::Tensor> parts = unwrapped(weight); parts.size() == 1)
      shards.push_back(std::move(parts.front()));
  }
  return shards;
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
                   i < gradients.size() ? sampled_size(memory_of(gradients[i])) : kUnknownSize,
                   kUnknownSize});
    }
  }
}

void note_sizes_on_device(std::span<const at::Tensor> weights,
                          std::span<const at::Tensor> gradients) {
  const auto is_on_device = [](const at::Tensor& each) { return each.defined() && !each.is_cpu(); };
  const auto any = std::ranges::find_if(weights, is_on_device);
  if (any == weights.end() || accelerator().is_capturing(any->device())) return;
  std::vector<at::Tensor> tensors;  // Each weight is followed by its gradient.
  {
    const Locked<SampledWeights> known;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const auto memory = is_on_device(weights[i]) ? memory_of(weights[i]) : std::nullopt;
      SampledWeight* weight = memory && memory->is_floating() ? known->obtain(*memory) : nullptr;
      if (weight == nullptr) continue;
      weight->add_if_arrived();
      tensors.push_back(weights[i]);
      tensors.push_back(i < gradients.size() ? gradients[i] : at::Tensor());
    }
  }
  const std::vector<DeviceSize> sizes = start_sampling(tensors);
  const std::int64_t call = run_progress().backward_calls;
  const Locked<SampledWeights> known;
  for (std::size_t i = 0; i < sizes.size(); i += 2) {
    if (SampledWeight* weight = known->find(storage_of(tensors[i])))
      weight->awaited = {call, sizes[i], sizes[i + 1]};
  }
}

void note_rate(std::span<const at::Tensor> weights, double rate) {
  // Under FSDP2 a backward pass reaches only copies of the weights, which it then frees.
  if (const std::vector<at::Tensor> shards = shards_of(weights); !shards.empty()) {
    note_sizes(shards, {});
    note_sizes_on_device(shards, {});
    set_rates(shards, static_cast<float>(rate));
  }
  set_rates(weights, static_cast<float>(rate));
}

void forget_sizes() {
  *Locked<SampledWeights>() = {};
}

Sizes sizes_so_far(bool may_wait) {
  std::vector<SampledWeight> weights;
  {
    const Locked<SampledWeights> known;
    known->by_storage.each(
        [&](const WeakStorage&, const SampledWeight& weight) { weights.push_back(weight); });
  }
  std::ranges::sort(weights, {}, &SampledWeight::order);
  std::vector<at::Tensor> tensors;
  std::vector<at::Tensor> on_device;
  for (const SampledWeight& weight : weights) {
    const at::Tensor& tensor = tensors.emplace_back(weight.view.lock());
    on_device.push_back(may_wait && memory_of(tensor) && !tensor.is_cpu() ? tensor : at::Tensor());
  }
  const std::vector<float> present = sample_now(on_device);

  Sizes sizes{.may_wait = may_wait};
  const std::int64_t next_call = run_progress().backward_calls + 1;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const auto memory = memory_of(tensors[i]);
    if (!memory) continue;
    const float now = memory->on_cpu() ? sampled_size(memory) : present[i];
    weights[i].add_if_arrived();
    if (weights[i].count == 0) continue;
    sizes.has_each_step |= memory->on_cpu() || weights[i].count > 1;
    sizes.weights.push_back(weights[i].view);
    sizes.histories.emplace_back(weights[i].history())
        .push_back({next_call, now, kUnknownSize, kUnknownSize});
  }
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
  for (const float size : whole_sizes(on_device)) largest = std::fmax(largest, size);
  return largest;
}

}  // namespace torchblame::detail
