#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace torchblame::detail {

/// A small value for each of the addresses tagged lately. It forgets on collision, and never
/// allocates, which makes it cheap enough for every op.
template <class Tag, int Bits>
class TagTable {
 public:
  /// `Tag{}` if the address has none.
  Tag get(const void* address) const {
    const Slot& slot = slots_[index(address)];
    return slot.address == address ? slot.tag : Tag{};
  }

  void set(const void* address, Tag tag) { slots_[index(address)] = {address, tag}; }

  void clear(const void* address) {
    Slot& slot = slots_[index(address)];
    if (slot.address == address) slot = {};
  }

 private:
  struct Slot {
    const void* address = nullptr;
    Tag tag{};
  };

  static std::size_t index(const void* address) {
    return (reinterpret_cast<std::uintptr_t>(address) * 0x9e3779b97f4a7c15) >> (64 - Bits);
  }

  std::array<Slot, std::size_t{1} << Bits> slots_{};
};

}  // namespace torchblame::detail
