#pragma once

#include <utility>

namespace torchblame::detail {

/// The operations on a storage's weak count. They let code that has no torch refer to a storage.
struct StorageTraits {
  void (*hold)(const void* storage);
  void (*release)(const void* storage);
  bool (*is_alive)(const void* storage);
};

/// Refers to a storage without keeping its memory. No other storage can get the same address while
/// this lives, so every record that outlives a call holds one of these in place of the address.
class WeakStorage {
 public:
  WeakStorage() = default;
  WeakStorage(const void* storage, const StorageTraits* traits)
      : storage_(storage), traits_(traits) {
    if (storage_ != nullptr) traits_->hold(storage_);
  }
  WeakStorage(const WeakStorage& other) : WeakStorage(other.storage_, other.traits_) {}
  WeakStorage(WeakStorage&& other) noexcept
      : storage_(std::exchange(other.storage_, nullptr)), traits_(other.traits_) {}
  WeakStorage& operator=(WeakStorage other) noexcept {
    std::swap(storage_, other.storage_);
    std::swap(traits_, other.traits_);
    return *this;
  }
  ~WeakStorage() {
    if (storage_ != nullptr) traits_->release(storage_);
  }

  /// True if this refers to a storage, even one that has been freed since.
  explicit operator bool() const { return storage_ != nullptr; }
  const void* address() const { return storage_; }
  bool is_alive() const { return storage_ != nullptr && traits_->is_alive(storage_); }

 private:
  const void* storage_ = nullptr;
  const StorageTraits* traits_ = nullptr;
};

}  // namespace torchblame::detail
