#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tests/fake_cuda/fake_cuda.h"

namespace fake_cuda {
namespace {

using Word = std::uint64_t;
using Work = std::function<void()>;

constexpr std::size_t kArenaSize = std::size_t{1} << 32;
constexpr int kInvalidContext = 201;
constexpr int kLaunchFailed = 719;
constexpr int kCaptureUnsupported = 900;

struct Trap {};

struct Stream {
  std::deque<Work> queue;
  std::vector<Work> captured;
  bool held = false;
  bool capturing = false;
  bool started = false;
};

// Kernels write to a copy of host pages. What they write arrives at a fence or at their end.
struct Mapping {
  std::vector<Word> shadow;
  std::vector<Word> flushed;
  Word* host;

  void flush() {
    for (std::size_t i = shadow.size(); i-- > 0;) {  // Backwards, to expose a missing fence.
      if (shadow[i] != flushed[i])
        __atomic_store_n(host + i, flushed[i] = shadow[i], __ATOMIC_RELEASE);
    }
  }
};

struct Function {
  void (*run)(const void*, const unsigned*);
  std::size_t args_size;
};

struct State {
  State() {
    const int file = memfd_create("device", 0);
    if (ftruncate(file, kArenaSize) != 0) std::abort();
    hidden = static_cast<char*>(mmap(nullptr, kArenaSize, PROT_NONE, MAP_SHARED, file, 0));
    visible =
        static_cast<char*>(mmap(nullptr, kArenaSize, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  }

  char* hidden;
  char* visible;
  std::atomic<std::size_t> used{0};
  const pid_t process = getpid();

  std::mutex mutex;
  std::condition_variable changed;
  std::array<Stream, 8> streams;
  std::vector<std::vector<Work>> graphs;
  std::map<std::string, int> settings;
  std::atomic<int> sticky_error{0};
  std::atomic<int> waits{0};
  std::atomic<int> launches{0};

  std::mutex running;  // One kernel at a time.
  std::deque<Mapping> mappings;
  std::vector<Mapping*> touched;
  std::mt19937 shuffler{0};  // NOLINT(bugprone-random-generator-seed): repeatable on purpose
};

State& state() {
  static auto* const instance = new State();
  if (instance->process != getpid()) std::abort();  // A forked child must not call the driver.
  return *instance;
}

thread_local std::vector<void*> contexts;

int setting(const char* name) {
  const std::lock_guard lock(state().mutex);
  return state().settings[name];
}

// The error that a call gives: one that a test has asked for, or that of a dead context.
int refusal(const char* call) {
  if (const int planted = setting(call)) return planted;
  return contexts.empty() ? kInvalidContext : state().sticky_error.load();
}

Stream& stream_at(const void* handle) {
  return state().streams.at(reinterpret_cast<std::uintptr_t>(handle));
}

// torch captures in the global mode, which forbids a wait on any stream.
bool is_any_capturing() {
  const std::lock_guard lock(state().mutex);
  return std::ranges::any_of(state().streams, &Stream::capturing);
}

void serve(Stream& stream) {
  State& all = state();
  for (std::unique_lock lock(all.mutex);;) {
    all.changed.wait(lock, [&] { return !stream.held && !stream.queue.empty(); });
    const Work work = stream.queue.front();
    const bool runs = all.sticky_error == 0 || all.settings["work_runs_after_fault"] != 0;
    lock.unlock();
    if (runs) work();
    lock.lock();
    stream.queue.pop_front();
    all.changed.notify_all();
  }
}

void run_kernel(const Function& function, std::vector<Word> args, unsigned grid, unsigned block) {
  State& all = state();
  const std::lock_guard lock(all.running);
  all.touched.clear();
  for (Word& word : args) {
    if (word - reinterpret_cast<Word>(all.hidden) < kArenaSize)
      word += static_cast<Word>(all.visible - all.hidden);
    for (Mapping& mapping : all.mappings) {
      if (word != reinterpret_cast<Word>(mapping.shadow.data())) continue;
      std::copy_n(mapping.host, mapping.shadow.size(), mapping.shadow.begin());
      mapping.flushed = mapping.shadow;
      all.touched.push_back(&mapping);
    }
  }
  std::vector<unsigned> order(std::size_t{grid} * block);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, all.shuffler);
  try {
    for (const unsigned thread : order) {
      function.run(args.data(), std::array{thread % block, thread / block, block, grid}.data());
    }
    for (Mapping* mapping : all.touched) mapping->flush();
  } catch (const Trap&) {
    kill_context(kLaunchFailed);
  }
}

}  // namespace

void* allocate(std::size_t size) {
  return state().hidden + state().used.fetch_add((size + 511) / 256 * 256);
}

void* readable(const void* address) {
  return state().visible + (static_cast<const char*>(address) - state().hidden);
}

void* stream_handle(int stream) {
  return reinterpret_cast<void*>(static_cast<std::uintptr_t>(stream));  // NOLINT(*-int-to-ptr)
}

void enqueue(int index, std::function<void()> work) {
  const std::lock_guard lock(state().mutex);
  Stream& stream = stream_at(stream_handle(index));
  if (stream.capturing) {
    stream.captured.push_back(std::move(work));
    return;
  }
  if (!std::exchange(stream.started, true)) std::thread(serve, std::ref(stream)).detach();
  stream.queue.push_back(std::move(work));
  state().changed.notify_all();
}

int drain(int index) {
  std::unique_lock lock(state().mutex);
  const Stream& stream = stream_at(stream_handle(index));
  if (stream.capturing) return kCaptureUnsupported;
  state().changed.wait(lock, [&] { return stream.queue.empty(); });
  return state().sticky_error;
}

void kill_context(int error) {
  state().sticky_error = error;
  if (setting("fault_wipes_host_pages") == 0) return;
  for (Mapping& mapping : state().mappings) std::fill_n(mapping.host, mapping.shadow.size(), 0);
}

// What tests and emulated kernels call.
extern "C" {

void fake_cuda_fence() {
  for (Mapping* mapping : state().touched) mapping->flush();
}

void fake_cuda_trap() {
  throw Trap();  // NOLINT(bugprone-std-exception-baseclass)
}

void fake_cuda_set(const char* name, int value) {
  const std::lock_guard lock(state().mutex);
  state().settings[name] = value;
}

void fake_cuda_hold(int stream, bool held) {
  const std::lock_guard lock(state().mutex);
  stream_at(stream_handle(stream)).held = held;
  state().changed.notify_all();
}

int fake_cuda_drain(int stream) {
  return drain(stream);
}

void fake_cuda_kill(int error) {
  kill_context(error);
}

int fake_cuda_waits() {
  return state().waits;
}

int fake_cuda_launches() {
  return state().launches;
}

int fake_cuda_peek(const void* address) {
  return *static_cast<const unsigned char*>(readable(address));
}

void fake_cuda_begin_capture(int stream) {
  const std::lock_guard lock(state().mutex);
  stream_at(stream_handle(stream)).capturing = true;
}

int fake_cuda_end_capture(int index) {
  const std::lock_guard lock(state().mutex);
  Stream& stream = stream_at(stream_handle(index));
  stream.capturing = false;
  state().graphs.push_back(std::exchange(stream.captured, {}));
  return static_cast<int>(state().graphs.size()) - 1;
}

void fake_cuda_replay(int graph, int stream) {
  for (const Work& work : state().graphs.at(static_cast<std::size_t>(graph))) enqueue(stream, work);
}

// The driver API.

int cuGetErrorName(int /*error*/, const char** name) {
  *name = "CUDA_ERROR_FAKE";
  return 0;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return index < kDevices ? 0 : 101;
}

int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  *value =
      attribute == 75 ? 9 : static_cast<int>(attribute == 99 && setting("no_host_register") == 0);
  return 0;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = stream_handle(device + 1);
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = contexts.empty() ? nullptr : contexts.back();
  return 0;
}

int cuCtxPushCurrent_v2(void* context) {
  contexts.push_back(context);
  return 0;
}

int cuCtxPopCurrent_v2(void** context) {
  *context = contexts.back();
  contexts.pop_back();
  return 0;
}

int cuStreamSynchronize(void* stream) {
  ++state().waits;
  if (is_any_capturing()) return kCaptureUnsupported;
  return contexts.empty() ? kInvalidContext
                          : drain(static_cast<int>(reinterpret_cast<std::uintptr_t>(stream)));
}

int cuCtxSynchronize() {
  ++state().waits;
  for (int stream = 0; stream < static_cast<int>(state().streams.size()); ++stream) drain(stream);
  return refusal(__func__);
}

int cuStreamIsCapturing(void* stream, int* status) {
  const std::lock_guard lock(state().mutex);
  *status = static_cast<int>(stream_at(stream).capturing);
  return 0;
}

int cuModuleLoadData(void** module, const char* path) {
  *module = dlopen(path, RTLD_NOW);
  return *module == nullptr ? 200 : refusal(__func__);
}

int cuModuleGetFunction(Function** function, void* module, const char* name) {
  *function = new Function{
      reinterpret_cast<decltype(Function::run)>(
          dlsym(module, (name + std::string("_run")).c_str())),
      *static_cast<const std::size_t*>(dlsym(module, (name + std::string("_size")).c_str()))};
  return refusal(__func__);
}

int cuMemAlloc_v2(void** address, std::size_t size) {
  *address = allocate(size);
  std::memset(readable(*address), 0xcd, size);
  return refusal(__func__);
}

int cuMemsetD8_v2(void* address, unsigned char value, std::size_t size) {
  enqueue(0, [=] { std::memset(readable(address), value, size); });
  return refusal(__func__);
}

int cuMemHostRegister_v2(void* host, std::size_t size, unsigned /*flags*/) {
  const std::lock_guard lock(state().running);
  state().mappings.push_back(
      {std::vector<Word>(size / sizeof(Word)), {}, static_cast<Word*>(host)});
  return refusal(__func__);
}

int cuMemHostAlloc(void** host, std::size_t size, unsigned flags) {
  *host = new Word[size / sizeof(Word)];
  return cuMemHostRegister_v2(*host, size, flags);
}

int cuMemHostGetDevicePointer_v2(void** device, void* host, unsigned /*flags*/) {
  const std::lock_guard lock(state().running);
  *device = std::ranges::find(state().mappings, host, &Mapping::host)->shadow.data();
  return refusal(__func__);
}

int cuLaunchKernel(const Function* function, unsigned grid, unsigned, unsigned, unsigned block,
                   unsigned, unsigned, unsigned, void* stream, void** arguments, void**) {
  if (const int error = refusal(__func__)) return error;
  ++state().launches;
  std::vector<Word> args((function->args_size + sizeof(Word) - 1) / sizeof(Word));
  std::memcpy(args.data(), arguments[0], function->args_size);
  enqueue(static_cast<int>(reinterpret_cast<std::uintptr_t>(stream)),
          [=] { run_kernel(*function, args, grid, block); });
  return 0;
}
}

}  // namespace fake_cuda
