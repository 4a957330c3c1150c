#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

// malloc puts a small block right beside the latest large one. If the small block lives on, the
// freed large one cannot merge with its neighbours, and is then too short for the next aligned
// tensor of the same size. So a record that is made between ops and that outlives them would cost
// the program a whole tensor, and we keep such records in pages of our own.

namespace torchblame::detail {

void* allocate_record(std::size_t bytes);
void free_record(void* record, std::size_t bytes) noexcept;

void* allocate_pages(std::size_t bytes);
void free_pages(void* pages, std::size_t bytes) noexcept;

/// All are in bytes, and are 0 if the system does not tell them.
struct ProcessSize {
  std::int64_t mapped = 0;
  std::int64_t resident = 0;
  std::int64_t own = 0;  ///< This part of the resident memory is neither a file's nor shared.
};

ProcessSize process_size();

/// Says whether a list of records may grow. It may take a few megabytes, and a small share of what
/// the process has needed so far.
class RecordBudget {
 public:
  bool is_spent_by(std::size_t bytes) { return bytes >= limit_ && bytes >= renew(); }

 private:
  [[gnu::cold]] std::size_t renew();
  std::size_t limit_ = 0;
};

template <class T>
struct RecordAllocator {
  using value_type = T;

  RecordAllocator() = default;
  template <class Other>
  RecordAllocator(const RecordAllocator<Other>& /*other*/) {}

  // NOLINTBEGIN(bugprone-sizeof-expression): containers also keep lists of pointers
  T* allocate(std::size_t count) { return static_cast<T*>(allocate_record(count * sizeof(T))); }
  void deallocate(T* records, std::size_t count) noexcept {
    free_record(static_cast<void*>(records), count * sizeof(T));
  }
  // NOLINTEND(bugprone-sizeof-expression)
  bool operator==(const RecordAllocator&) const = default;
};

/// `new` puts an object of a class that derives from this among the records.
struct InRecordMemory {
  static void* operator new(std::size_t bytes) { return allocate_record(bytes); }
  static void operator delete(void* record, std::size_t bytes) { free_record(record, bytes); }
};

template <class T, class... Arguments>
std::shared_ptr<T> make_record(Arguments&&... arguments) {
  return std::allocate_shared<T>(RecordAllocator<T>(), std::forward<Arguments>(arguments)...);
}

template <class T>
using RecordVector = std::vector<T, RecordAllocator<T>>;
template <class T>
using RecordDeque = std::deque<T, RecordAllocator<T>>;
template <class Key, class T>
using RecordMap = std::unordered_map<Key, T, std::hash<Key>, std::equal_to<>,
                                     RecordAllocator<std::pair<const Key, T>>>;
template <class Key, class T>
using RecordMultimap = std::unordered_multimap<Key, T, std::hash<Key>, std::equal_to<>,
                                               RecordAllocator<std::pair<const Key, T>>>;

}  // namespace torchblame::detail
