#pragma once

#include <Python.h>

#include <array>
#include <bitset>
#include <cstdint>
#include <unordered_map>

namespace torchblame::python {

/// A set of objects that takes one bit for each 16 bytes of the heap that they lie in. A table of
/// their addresses would be too large when memory has run out, and several times slower.
class ObjectSet {
 public:
  /// The result is true if the object was not in the set.
  bool insert(const PyObject* object) {
    const auto unit = reinterpret_cast<std::uintptr_t>(object) / kAlignment;
    auto& [region, bits] = recent_[(unit / kUnits) % recent_.size()];
    if (bits == nullptr || region != unit / kUnits) {
      bits = &regions_[unit / kUnits];
      region = unit / kUnits;
    }
    if (bits->test(unit % kUnits)) return false;
    bits->set(unit % kUnits);
    return true;
  }

 private:
  static constexpr std::size_t kAlignment = 16;
  static constexpr std::size_t kUnits = 16384;
  using Bits = std::bitset<kUnits>;

  std::unordered_map<std::uintptr_t, Bits> regions_;
  std::array<std::pair<std::uintptr_t, Bits*>, 256> recent_{};
};

}  // namespace torchblame::python
