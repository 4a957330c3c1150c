#include "tests/cuda_stub/native/card.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

namespace cuda_stub {
namespace {

constexpr std::size_t kArenaSize = std::size_t{1} << 37;
constexpr std::size_t kPage = 4096;
constexpr int kRelaxed = 2;
constexpr int kCaptureUnsupported = 900;
constexpr int kCaptureInvalidated = 901;

// All work has a number, in the order in which it was queued.
struct Queued {
  long number;
  Work work;
  std::vector<Bytes> written;
};

struct Point {
  Stream stream = nullptr;
  long number = 0;
};

struct Card {
  Card() {
    const int file = memfd_create("device", 0);
    if (ftruncate(file, kArenaSize) != 0) std::abort();
    hidden = static_cast<char*>(mmap(nullptr, kArenaSize, PROT_NONE, MAP_SHARED, file, 0));
    visible =
        static_cast<char*>(mmap(nullptr, kArenaSize, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  }

  const pid_t process = getpid();
  std::recursive_mutex running;  // One piece of work runs at a time.
  std::mutex mutex;
  char* hidden;
  char* visible;
  std::size_t used = 0;
  std::map<const void*, std::size_t> sizes;
  std::map<Stream, std::deque<Queued>> queues;
  long queued = 0;
  Point now;  // This work is running.
  std::map<const void*, Point> events;
  std::set<const void*> loaded;
  std::atomic<int> sticky_error{0};
  bool is_capturing = false;
  bool is_capture_spoiled = false;
  Stream capturing = nullptr;
  std::vector<Work> captured;
  std::deque<std::vector<Work>> graphs;
};

Card& card() {
  static auto* const instance = new Card();
  if (instance->process != getpid())
    std::abort();  // A forked child must not use its parent's card.
  return *instance;
}

thread_local int capture_mode = 0;

// The caller holds the lock.
bool is_pending(Point point) {
  const std::deque<Queued>& queue = card().queues[point.stream];
  return !queue.empty() && queue.front().number <= point.number;
}

int run_until(Point point) {
  const std::lock_guard running(card().running);
  for (std::unique_lock lock(card().mutex); is_pending(point);) {
    const Queued next = std::move(card().queues[point.stream].front());
    card().queues[point.stream].pop_front();
    const Point outer = std::exchange(card().now, {point.stream, next.number});
    lock.unlock();
    if (sticky_error() == 0 || setting("work_runs_after_fault") != 0) next.work();
    lock.lock();
    card().now = outer;
  }
  return sticky_error();
}

Point point_of(const void* event) {
  const std::lock_guard lock(card().mutex);
  return card().events[event];
}

}  // namespace

std::atomic<long>& setting(const std::string& name) {
  static auto& settings = *new std::map<std::string, std::atomic<long>>();
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  return settings[name];
}

void* allocate(std::size_t size) {
  const std::lock_guard lock(card().mutex);
  const std::size_t rounded = (size + kPage) / kPage * kPage;
  if (card().used + rounded > kArenaSize) return nullptr;
  char* address = card().hidden + std::exchange(card().used, card().used + rounded);
  card().sizes[address] = rounded;
  setting("bytes_allocated") += static_cast<long>(rounded);
  return address;
}

void release(void* address) {
  wait_for_all();
  const std::lock_guard lock(card().mutex);
  if (address == nullptr) return;
  madvise(readable(address), card().sizes.at(address), MADV_REMOVE);
  setting("bytes_allocated") -= static_cast<long>(card().sizes.at(address));
}

void* readable(const void* address) {
  const auto offset =
      reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(card().hidden);
  return offset < kArenaSize ? card().visible + offset : const_cast<void*>(address);
}

int enqueue(Stream stream, Work work, std::vector<Bytes> written) {
  const std::lock_guard lock(card().mutex);
  if (card().is_capturing && card().capturing == stream) {
    card().captured.push_back(std::move(work));
  } else if (sticky_error() == 0) {
    card().queues[stream].push_back({++card().queued, std::move(work), std::move(written)});
  }
  return sticky_error();
}

int wait_for(Stream stream) {
  return run_until({stream, LONG_MAX});
}

int wait_for_all() {
  for (;;) {
    std::unique_lock lock(card().mutex);
    const auto busy =
        std::ranges::find_if(card().queues, [](const auto& each) { return !each.second.empty(); });
    if (busy == card().queues.end()) return sticky_error();
    lock.unlock();
    wait_for(busy->first);
  }
}

bool is_idle(Stream stream) {
  const std::lock_guard lock(card().mutex);
  return card().queues[stream].empty();
}

void record_event(const void* event, Stream stream) {
  const std::lock_guard lock(card().mutex);
  card().events[event] = {stream, card().queued};
}

bool has_happened(const void* event) {
  const std::lock_guard lock(card().mutex);
  return !is_pending(card().events[event]);
}

int wait_for_event(const void* event) {
  return run_until(point_of(event));
}

int enqueue_wait(Stream stream, const void* event) {
  if (has_happened(event) || is_capturing(stream)) return sticky_error();
  return enqueue(stream, [point = point_of(event)] { run_until(point); });
}

void note_read(Bytes bytes) {
  const auto overlaps = [&](Bytes other) {
    return other.data() < bytes.data() + bytes.size() && bytes.data() < other.data() + other.size();
  };
  const std::lock_guard lock(card().mutex);
  for (const auto& [stream, queue] : card().queues) {
    for (const Queued& each : queue) {
      if (each.number < card().now.number && std::ranges::any_of(each.written, overlaps))
        ++setting("races");
    }
  }
}

void load_kernel(const void* kernel) {
  std::unique_lock lock(card().mutex);
  if (!card().loaded.insert(kernel).second || card().is_capturing) return;
  lock.unlock();
  wait_for_all();
}

int sticky_error() {
  return card().sticky_error;
}

void kill_context(int error) {
  int none = 0;
  card().sticky_error.compare_exchange_strong(none, error);
}

int unsafe_call() {
  const std::lock_guard lock(card().mutex);
  if (!card().is_capturing || capture_mode == kRelaxed) return 0;
  card().is_capture_spoiled = true;
  return kCaptureUnsupported;
}

void exchange_capture_mode(int* mode) {
  std::swap(*mode, capture_mode);
}

bool is_capturing(Stream stream) {
  const std::lock_guard lock(card().mutex);
  return card().is_capturing && card().capturing == stream;
}

void begin_capture(Stream stream) {
  const std::lock_guard lock(card().mutex);
  card().is_capturing = true;
  card().capturing = stream;
}

int end_capture(void** graph) {
  const std::lock_guard lock(card().mutex);
  card().is_capturing = false;
  *graph = &card().graphs.emplace_back(std::exchange(card().captured, {}));
  return std::exchange(card().is_capture_spoiled, false) ? kCaptureInvalidated : 0;
}

int replay(const void* graph, Stream stream) {
  for (const Work& work : *static_cast<const std::vector<Work>*>(graph)) enqueue(stream, work);
  return sticky_error();
}

// What the tests and the emulated kernels call.
extern "C" {

long stub_get(const char* name) {
  return setting(name);
}

void stub_set(const char* name, long value) {
  setting(name) = value;
}

void stub_kill(int error) {
  kill_context(error);
}

void* stub_readable(const void* address) {
  return readable(address);
}

// `written` has the start and the length of each of `count` runs of bytes.
void stub_enqueue(Stream stream, void (*run)(long), long number, const long* written, long count) {
  std::vector<Bytes> runs;
  for (long i = 0; i < count; ++i) {
    const auto* start = reinterpret_cast<const char*>(written[2 * i]);  // NOLINT(*-no-int-to-ptr)
    runs.emplace_back(start, written[(2 * i) + 1]);
  }
  enqueue(stream, [=] { run(number); }, std::move(runs));
}

int stub_wait_for(Stream stream) {
  return wait_for(stream);
}

int stub_drain() {
  return wait_for_all();
}
}

}  // namespace cuda_stub
