#include "exceptions/report/memory.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include "exceptions/report/text.h"

namespace torchblame::detail {
namespace {

// This reads "1.50 GiB" or "512 bytes" at the start of a text.
std::optional<std::int64_t> size_at(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, double>, 4> kUnits{
      {{" bytes", 1}, {" KiB", 0x1p10}, {" MiB", 0x1p20}, {" GiB", 0x1p30}}};
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  text.remove_prefix(static_cast<std::size_t>(end - text.data()));
  for (const auto& [unit, bytes] : kUnits) {
    if (error == std::errc() && text.starts_with(unit) && number >= 0 && number * bytes < 0x1p63)
      return static_cast<std::int64_t>(number * bytes);
  }
  return std::nullopt;
}

std::optional<std::int64_t> size_after(std::string_view text, std::string_view lead) {
  const auto at = text.find(lead);
  return at == std::string_view::npos ? std::nullopt : size_at(text.substr(at + lead.size()));
}

// The size ends where `trail` begins.
std::optional<std::int64_t> size_before(std::string_view text, std::string_view trail) {
  const auto end = text.find(trail);
  const auto unit = end == std::string_view::npos || end == 0 ? end : text.rfind(' ', end - 1);
  if (unit == std::string_view::npos || unit == 0) return std::nullopt;
  return size_at(text.substr(text.rfind(' ', unit - 1) + 1));
}

std::optional<DeviceMemory> device_memory_in(std::string_view message) {
  const auto capacity = size_after(message, "total capacity of ");
  const auto free = size_before(message, " is free");
  const auto allocated = size_before(message, " is allocated by PyTorch");
  const auto cached = size_before(message, " is reserved by PyTorch but unallocated");
  if (!capacity || !free || !allocated || !cached) return std::nullopt;
  return DeviceMemory{*capacity,
                      *free,
                      *allocated,
                      *cached,
                      size_after(message, "this process has "),
                      size_before(message, " allowed;")};
}

std::string device_in(std::string_view message) {
  std::string device = contains(message, "XPU out of memory") ? "xpu" : "cuda";
  const auto at = message.find("GPU ");
  const std::string_view rest = at == std::string_view::npos ? "" : message.substr(at + 4);
  const std::string_view index = rest.substr(0, rest.find_first_not_of("0123456789"));
  return index.empty() ? device : device + ":" + std::string(index);
}

bool is_named(const Holder& holder) {
  return !holder.is_model() && holder.kind != HolderKind::Activations;
}

// The largest holder may be a data set that has long been loaded.
std::optional<std::size_t> holder_behind_growth(const MemoryFacts& facts, std::int64_t growth) {
  constexpr std::int64_t kLeastShare = 8;
  std::optional<std::size_t> best;
  double least_misfit = 0;
  for (std::size_t i = 0; i < facts.holders.size(); ++i) {
    const std::int64_t gain = facts.holders[i].bytes - facts.holders[i].earlier_bytes;
    if (!is_named(facts.holders[i]) || growth <= 0 || gain <= growth / kLeastShare) continue;
    const double misfit =
        std::abs(std::log(static_cast<double>(gain) / static_cast<double>(growth)));
    if (best && misfit >= least_misfit) continue;
    best = i;
    least_misfit = misfit;
  }
  return best;
}

}  // namespace

std::int64_t DeviceMemory::outside_torch() const {
  return std::max<std::int64_t>(capacity - free - allocated - cached, 0);
}

std::optional<std::int64_t> Shortage::in_use() const {
  return on_device ? std::optional(on_device->allocated) : resident;
}

bool Holder::has_small_views() const {
  constexpr std::int64_t kSmallShare = 4;
  const std::int64_t own = bytes - graph_bytes;
  return (kind == HolderKind::Container || kind == HolderKind::Tensor) && own >= graph_bytes &&
         own > kSmallShare * shown_bytes;
}

std::optional<Shortage> shortage_in(std::string_view type, std::string_view message) {
  if (contains(message, "DefaultCPUAllocator: ") && contains(message, "you tried to allocate "))
    return Shortage{.request = size_after(message, "you tried to allocate ")};
  if (type == "MemoryError" || message == "std::bad_alloc") return Shortage();
  if (type != "OutOfMemoryError" && !message.starts_with("CUDA error: out of memory"))
    return std::nullopt;
  return Shortage{device_in(message), size_after(message, "Tried to allocate "),
                  device_memory_in(message)};
}

void find_memory_cause(MemoryFacts& facts) {
  // A holder with less than this share of what is in use is not why memory has run out.
  constexpr std::int64_t kTellingShare = 20;
  constexpr std::int64_t kGiantShare = 4;
  const Shortage& shortage = facts.shortage;
  const std::int64_t in_use = std::max(shortage.in_use().value_or(0), facts.found);
  const std::int64_t request = shortage.request.value_or(0);
  const auto largest = [&](auto matches) {
    const auto found = std::ranges::find_if(facts.holders, matches);
    return found == facts.holders.end()
               ? std::nullopt
               : std::optional(static_cast<std::size_t>(found - facts.holders.begin()));
  };
  const auto named =
      shortage.growth ? holder_behind_growth(facts, *shortage.growth) : largest(is_named);
  const std::int64_t named_bytes = named ? facts.holders[*named].bytes : 0;
  // The steps of one giant expression are each about as large as the request.
  const auto freed = largest([](const Holder& each) { return each.kind == HolderKind::Freed; });
  const std::int64_t of_same_expression =
      freed ? std::min(facts.holders[*freed].bytes, 2 * request) : 0;
  const auto& device = shortage.on_device;
  const bool would_fit =
      device && request <= device->allowed.value_or(device->capacity) - device->allocated;

  facts.culprit.reset();
  if (would_fit && device->outside_torch() > std::max(in_use, device->capacity / kGiantShare)) {
    facts.cause = MemoryCause::OutsideTorch;
  } else if (would_fit && request <= device->cached + device->free &&
             device->cached >= std::max(request / 2, facts.found - facts.model) &&
             device->cached > device->capacity / kTellingShare) {
    facts.cause = MemoryCause::Fragmentation;
  } else if (request > facts.found - facts.model - of_same_expression &&
             request > (in_use - of_same_expression) / kGiantShare) {
    facts.cause = MemoryCause::GiantRequest;
  } else if (std::max(named_bytes, facts.activations) <= in_use / kTellingShare) {
    facts.cause = !shortage.growth && facts.model > in_use / kGiantShare ? MemoryCause::Model
                                                                         : MemoryCause::Unknown;
  } else if (facts.activations > named_bytes) {
    facts.cause = MemoryCause::Activations;
    facts.culprit =
        largest([](const Holder& each) { return each.kind == HolderKind::Activations; });
  } else {
    const HolderKind kind = facts.holders[*named].kind;
    facts.cause = kind == HolderKind::Container ? MemoryCause::Container
                  : kind == HolderKind::Chain   ? MemoryCause::Chain
                  : kind == HolderKind::Freed   ? MemoryCause::Freed
                                                : MemoryCause::GiantTensor;
    facts.culprit = named;
  }
}

}  // namespace torchblame::detail
