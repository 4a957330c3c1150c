#include "tests/cuda_stub/native/card.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

namespace cuda_stub {
namespace {

constexpr std::size_t kArenaSize = std::size_t{1} << 37;
constexpr std::size_t kPage = 4096;
constexpr int kRelaxed = 2;
constexpr int kCaptureUnsupported = 900;
constexpr int kCaptureInvalidated = 901;

using Queued = std::pair<Stream, Work>;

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
  std::deque<Queued> queue;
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

bool run_next() {
  const std::lock_guard running(card().running);
  std::unique_lock lock(card().mutex);
  if (card().queue.empty()) return false;
  const Work work = card().queue.front().second;
  lock.unlock();
  if (sticky_error() == 0 || setting("work_runs_after_fault") != 0) work();
  lock.lock();
  card().queue.pop_front();
  return true;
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

int enqueue(Stream stream, Work work) {
  const std::lock_guard lock(card().mutex);
  if (card().is_capturing && card().capturing == stream) {
    card().captured.push_back(std::move(work));
  } else if (sticky_error() == 0) {
    card().queue.emplace_back(stream, std::move(work));
  }
  return sticky_error();
}

// Events are not followed, so a wait also runs what other streams were given before.
int wait_for(Stream stream) {
  while (!is_idle(stream)) run_next();
  return sticky_error();
}

int wait_for_all() {
  while (run_next()) {
  }
  return sticky_error();
}

bool is_idle(Stream stream) {
  const std::lock_guard lock(card().mutex);
  return std::ranges::count(card().queue, stream, &Queued::first) == 0;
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

void stub_enqueue(Stream stream, void (*run)(long), long number) {
  enqueue(stream, [=] { run(number); });
}

int stub_drain() {
  return wait_for_all();
}
}

}  // namespace cuda_stub
