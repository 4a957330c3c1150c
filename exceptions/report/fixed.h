#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string_view>

// The containers of a mapped record. All zeros are their empty state, and they never allocate.

namespace torchblame::detail {

/// A text that is cut where it does not fit.
template <std::size_t Size>
class FixedText {
 public:
  void clear() { size_ = 0; }
  void append(std::string_view text) {
    size_ += static_cast<std::uint32_t>(text.copy(bytes_.data() + size_, Size - size_));
  }
  void set(std::string_view text) {
    clear();
    append(text);
  }
  std::string_view view() const { return {bytes_.data(), std::min<std::size_t>(size_, Size)}; }
  static constexpr std::size_t capacity() { return Size; }

 private:
  std::uint32_t size_;
  std::array<char, Size> bytes_;
};

/// A list that ignores what comes after it is full.
template <class T, std::size_t Size>
class FixedList {
 public:
  void clear() { size_ = 0; }
  static constexpr std::size_t capacity() { return Size; }
  bool is_full() const { return size_ >= Size; }
  void push_back(const T& item) {
    if (is_full()) return;
    items_[size_] = item;
    ++size_;
  }
  std::span<T> items() { return std::span(items_).first(std::min<std::size_t>(size_, Size)); }
  std::span<const T> items() const { return const_cast<FixedList*>(this)->items(); }

 private:
  std::uint32_t size_;
  std::array<T, Size> items_;
};

using PathText = FixedText<508>;
using NameText = FixedText<124>;

}  // namespace torchblame::detail
