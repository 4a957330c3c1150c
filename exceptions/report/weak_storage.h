#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

namespace torchblame::detail {

struct StorageTraits;

/// What is left of a storage for as long as any record refers to it. `anomaly/tensors/storages`
/// owns these.
struct KnownStorage {
  const void* address = nullptr;
  const StorageTraits* traits = nullptr;
  mutable std::atomic<std::uint32_t> handles{0};
  /// We hold a weak reference, so no other storage can have the address.
  std::atomic<bool> is_pinned{false};
  std::uint64_t pinned_since = 0;  ///< That reference was held between these two ticks.
  std::uint64_t pinned_until = 0;
};

/// Tells storages apart, dead ones too, while a `WeakStorage` refers to them.
using StorageId = const KnownStorage*;

/// Refers to a storage without keeping any of its memory. Addresses are used again, so every record
/// that outlives a call holds one of these in place of the address.
class WeakStorage {
 public:
  WeakStorage() = default;
  explicit WeakStorage(StorageId id) : id_(id) {
    if (id_ != nullptr) id_->handles.fetch_add(1, std::memory_order_relaxed);
  }
  WeakStorage(const WeakStorage& other) : WeakStorage(other.id_) {}
  WeakStorage(WeakStorage&& other) noexcept : id_(std::exchange(other.id_, nullptr)) {}
  WeakStorage& operator=(WeakStorage other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~WeakStorage() {
    if (id_ != nullptr) id_->handles.fetch_sub(1, std::memory_order_release);
  }

  /// True if this refers to a storage, even one that has been freed since.
  explicit operator bool() const { return id_ != nullptr; }
  StorageId id() const { return id_; }
  /// This takes no lock, and so may be false for a while after the storage has died.
  bool is_known_dead() const {
    return id_ == nullptr || !id_->is_pinned.load(std::memory_order_acquire);
  }
  /// The caller keeps the storage at that address alive.
  bool refers_to(const void* living) const { return !is_known_dead() && id_->address == living; }
  /// Once the storage is dead, another may have this address.
  const void* last_address() const { return id_ == nullptr ? nullptr : id_->address; }

 private:
  StorageId id_ = nullptr;
};

}  // namespace torchblame::detail
