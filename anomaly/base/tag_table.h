#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace torchblame::detail {

/// An address as a number that can only be compared. Whoever stores one says why a later object at
/// the same address cannot be mistaken for the first.
enum class AddressKey : std::uintptr_t {};

inline AddressKey key_of(const void* address) {
  return AddressKey{reinterpret_cast<std::uintptr_t>(address)};
}

template <int Bits>
std::size_t hash_address(const void* address) {
  return (reinterpret_cast<std::uintptr_t>(address) * 0x9e3779b97f4a7c15) >> (64 - Bits);
}

/// Counts the members of a set of addresses by their hash, so that most strangers can be told
/// apart without the set's lock.
class AddressFilter {
 public:
  bool may_contain(const void* address) const {
    return size_.load(std::memory_order_relaxed) != 0 &&
           counts_[hash_address<kBits>(address)].load(std::memory_order_relaxed) != 0;
  }

  void add(const void* address) {
    ++size_;
    ++counts_[hash_address<kBits>(address)];
  }

  void remove(const void* address) {
    --size_;
    --counts_[hash_address<kBits>(address)];
  }

 private:
  static constexpr int kBits = 12;
  std::atomic<std::uint32_t> size_{0};
  std::array<std::atomic<std::uint16_t>, std::size_t{1} << kBits> counts_{};
};

/// A small value for each of the addresses tagged lately. It forgets on collision, and never
/// allocates, which makes it cheap enough for every op. Its user sets or clears the tag of each new
/// result, so a dead object's tag does not pass to the next one that an op makes at its address.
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

  static std::size_t index(const void* address) { return hash_address<Bits>(address); }

  std::array<Slot, std::size_t{1} << Bits> slots_{};
};

}  // namespace torchblame::detail
