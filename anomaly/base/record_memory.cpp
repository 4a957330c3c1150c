#include "anomaly/base/record_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <memory_resource>
#include <new>

#include "anomaly/base/shared_state.h"

namespace torchblame::detail {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr bool kUsesMalloc = true;  // The sanitizer sees only the blocks of malloc.
#else
constexpr bool kUsesMalloc = false;
#endif

// A longer record is rare enough for pages of its own, which the system gets back with it.
constexpr std::size_t kLongestPooled = 65536;

constexpr std::size_t kLeastBudget = std::size_t{5} << 20;
constexpr std::size_t kGreatestBudget = std::size_t{48} << 20;
constexpr std::size_t kShareOfProcess = 64;

class OwnPages final : public std::pmr::memory_resource {
  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    return allocate_pages(bytes);
  }

  void do_deallocate(void* pages, std::size_t bytes, std::size_t /*alignment*/) override {
    free_pages(pages, bytes);
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

struct RecordPool {
  OwnPages pages;
  std::pmr::unsynchronized_pool_resource blocks{{.largest_required_pool_block = kLongestPooled},
                                                &pages};
};

}  // namespace

void* allocate_pages(std::size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return pages;
}

void free_pages(void* pages, std::size_t bytes) noexcept {
  munmap(pages, bytes);
}

void* allocate_record(std::size_t bytes) {
  if (kUsesMalloc) return ::operator new(bytes);
  if (bytes > kLongestPooled) return allocate_pages(bytes);
  return Locked<RecordPool>()->blocks.allocate(bytes);
}

void free_record(void* record, std::size_t bytes) noexcept {
  if (kUsesMalloc) return ::operator delete(record);
  if (bytes > kLongestPooled) return free_pages(record, bytes);
  Locked<RecordPool>()->blocks.deallocate(record, bytes);
}

// The peak that `getrusage` gives may be that of the process which has started this one.
std::size_t RecordBudget::renew() {
  const std::size_t share = static_cast<std::size_t>(process_size().resident) / kShareOfProcess;
  return limit_ = std::max(limit_, std::min(kLeastBudget + share, kGreatestBudget));
}

ProcessSize process_size() {
  ProcessSize pages;
  std::int64_t shared = 0;
  std::ifstream("/proc/self/statm") >> pages.mapped >> pages.resident >> shared;
  const std::int64_t page = getpagesize();
  return {pages.mapped * page, pages.resident * page, (pages.resident - shared) * page};
}

}  // namespace torchblame::detail
