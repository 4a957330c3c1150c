#include "anomaly/explain/memory_reserve.h"

#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>

#include "anomaly/base/record_memory.h"
#include "anomaly/base/shared_state.h"

namespace torchblame::detail {
namespace {

constexpr std::int64_t kReserveBytes = 64 << 20;

struct Reserve {
  void map(std::int64_t wanted) {
    // The reserve must be writable, or limits on data and on committed memory would not count it.
    void* mapped = wanted <= 0 ? MAP_FAILED
                               : mmap(nullptr, static_cast<std::size_t>(wanted),
                                      PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    start = mapped == MAP_FAILED ? nullptr : mapped;
    bytes = start == nullptr ? 0 : wanted;
  }

  void* start = nullptr;
  std::int64_t bytes = 0;
  std::int64_t size_before_loan = 0;
  int loans = 0;
};

}  // namespace

void set_reserve_aside() {
  const Locked<Reserve> reserve;
  if (reserve->start == nullptr && reserve->loans == 0) reserve->map(kReserveBytes);
}

void lend_reserve() {
  const Locked<Reserve> reserve;
  if (reserve->loans++ > 0) return;
  if (reserve->start != nullptr) munmap(reserve->start, static_cast<std::size_t>(reserve->bytes));
  reserve->size_before_loan = process_size().mapped + reserve->bytes;
  reserve->map(0);
}

void restore_reserve() {
  const Locked<Reserve> reserve;
  if (--reserve->loans > 0) return;
  malloc_trim(0);
  reserve->map(std::min(reserve->size_before_loan - process_size().mapped, kReserveBytes));
}

}  // namespace torchblame::detail
