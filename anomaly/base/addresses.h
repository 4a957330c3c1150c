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

}  // namespace torchblame::detail
