// The part of the runtime and of cuBLAS that torch needs. Its kernels are counted and dropped.

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tests/cuda_stub/native/card.h"

namespace cuda_stub {
namespace {

constexpr int kVersion = 13000;
constexpr int kOutOfMemory = 2;
constexpr int kInvalidDevice = 101;
constexpr int kNotReady = 600;
constexpr int kCublasExecutionFailed = 13;

thread_local int current_device = 0;
thread_local int last_error = 0;
thread_local bool is_muted = false;  // The values of the op that is running are computed in Python.

bool moves_memory() {
  return !is_muted && setting("only_counts") == 0;
}

int drop_launch() {
  ++setting("torch_launches");
  if (const auto planted = static_cast<int>(setting("next_launch").exchange(0)))
    return last_error = planted;
  return sticky_error();
}

int drop_product() {
  return drop_launch() == 0 ? 0 : kCublasExecutionFailed;
}

int answer(int* into, int value) {
  *into = value;
  return 0;
}

int make_handle(void** handle) {
  *handle = new char;
  return 0;
}

constexpr std::size_t kCapacity = std::size_t{80} << 30;

std::size_t unused_bytes() {
  return kCapacity -
         static_cast<std::size_t>(setting("bytes_allocated") + setting("bytes_of_others"));
}

int drop_kernel(const void* kernel) {
  load_kernel(kernel);
  return drop_launch();
}

std::atomic<long>& pinned_at(const void* address) {
  return setting("pinned at " + std::to_string(reinterpret_cast<std::uintptr_t>(address)));
}

std::vector<Bytes> bytes_at(const void* address, std::size_t size) {
  return {Bytes(static_cast<const char*>(readable(address)), size)};
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

void** __cudaRegisterFatBinary(void* /*binary*/) {
  static void* handle = nullptr;
  return &handle;
}

int __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return 0;
}

int __cudaLaunchKernel(const void* kernel) {
  return drop_kernel(kernel);
}
int cudaLaunchKernel(const void* kernel) {
  return drop_kernel(kernel);
}
int cudaLaunchKernelExC(const void* /*configuration*/, const void* kernel) {
  return drop_kernel(kernel);
}
int cublasLtMatmul() {
  return drop_product();
}
int cublasGemmEx() {
  return drop_product();
}
int cublasSgemm_v2() {
  return drop_product();
}
int cublasGemmStridedBatchedEx() {
  return drop_product();
}
int cublasSgemmStridedBatched() {
  return drop_product();
}

int cublasCreate_v2(void** handle) {
  return make_handle(handle);
}
int cudaEventCreateWithFlags(void** event, unsigned /*flags*/) {
  return make_handle(event);
}
int cudaStreamCreateWithPriority(void** stream, unsigned /*flags*/, int /*priority*/) {
  return make_handle(stream);
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  return answer(found, 1);
}
int cudaGetDeviceCount(int* count) {
  return answer(count, kDevices);
}
int cudaGetDevice(int* device) {
  return answer(device, current_device);
}
int cudaDriverGetVersion(int* version) {
  return answer(version, kVersion);
}
int cudaRuntimeGetVersion(int* version) {
  return answer(version, kVersion);
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) {
  return answer(blocks, 2);
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  return answer(blocks, 2);
}
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return answer(least, 0) + answer(greatest, -5);
}

int cudaSetDevice(int device) {
  if (device >= kDevices) return last_error = kInvalidDevice;
  current_device = device;
  return 0;
}

int cudaGetLastError() {
  return sticky_error() != 0 ? sticky_error() : std::exchange(last_error, 0);
}
int cudaPeekAtLastError() {
  return sticky_error() != 0 ? sticky_error() : last_error;
}
const char* cudaGetErrorName(int /*error*/) {
  return "cudaErrorOfTheStub";
}

const char* cudaGetErrorString(int error) {
  static const std::map<int, const char*> texts{
      {2, "out of memory"},
      {9, "invalid configuration argument"},
      {101, "invalid device ordinal"},
      {700, "an illegal memory access was encountered"},
      {710, "device-side assert triggered"},
      {719, "unspecified launch failure"},
      {900, "operation not permitted when stream is capturing"},
      {901, "operation failed due to a previous error during capture"}};
  return texts.contains(error) ? texts.at(error) : "unknown error";
}

int cudaMalloc(void** address, std::size_t size) {
  *address = size <= unused_bytes() ? allocate(size) : nullptr;
  return *address == nullptr ? last_error = kOutOfMemory : sticky_error();
}

int cudaFree(void* address) {
  release(address);
  return 0;
}

int cudaHostAlloc(void** address, std::size_t size, unsigned /*flags*/) {
  *address = std::malloc(size);  // NOLINT(*-no-malloc)
  pinned_at(*address) = 1;
  return 0;
}

int cudaMemGetInfo(std::size_t* unused, std::size_t* total) {
  *total = kCapacity;
  *unused = unused_bytes();
  return 0;
}

int cudaMemcpyAsync(void* to, const void* from, std::size_t size, int /*kind*/, Stream stream) {
  const bool leaves_device = readable(from) != from && readable(to) == to;
  if (leaves_device) setting("bytes_to_host") += static_cast<long>(size);
  if (moves_memory() && readable(from) == from) {
    // CUDA has read pageable memory by the time that this returns.
    const auto* bytes = static_cast<const char*>(from);
    enqueue(
        stream,
        [to, copy = std::vector(bytes, bytes + size)] {
          std::memcpy(readable(to), copy.data(), copy.size());
        },
        bytes_at(to, size));
  } else if (moves_memory()) {
    enqueue(stream, [=] { std::memmove(readable(to), readable(from), size); }, bytes_at(to, size));
  } else if (leaves_device && setting("only_counts") != 0) {
    std::memset(to, 0, size);
  }
  return drop_launch();
}

int cudaMemsetAsync(void* to, int value, std::size_t size, Stream stream) {
  if (moves_memory())
    enqueue(stream, [=] { std::memset(readable(to), value, size); }, bytes_at(to, size));
  return drop_launch();
}

int cudaStreamSynchronize(Stream stream) {
  ++setting("torch_waits");
  const int error = unsafe_call();
  return error != 0 ? error : wait_for(stream);
}

int cudaDeviceSynchronize() {
  ++setting("torch_waits");
  const int error = unsafe_call();
  return error != 0 ? error : wait_for_all();
}

int cudaEventRecord(void* event, Stream stream) {
  record_event(event, stream);
  return sticky_error();
}

int cudaEventRecordWithFlags(void* event, Stream stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

int cudaEventQuery(void* event) {
  if (const int error = sticky_error()) return error;
  return has_happened(event) ? 0 : kNotReady;
}

int cudaEventSynchronize(void* event) {
  return wait_for_event(event);
}
int cudaStreamWaitEvent(Stream stream, void* event, unsigned /*flags*/) {
  return enqueue_wait(stream, event);
}
int cudaStreamQuery(Stream stream) {
  return is_idle(stream) ? sticky_error() : kNotReady;
}

int cudaStreamBeginCapture(Stream stream, int /*mode*/) {
  begin_capture(stream);
  return 0;
}

int cudaStreamEndCapture(Stream /*stream*/, void** graph) {
  return end_capture(graph);
}
int cudaStreamIsCapturing(Stream stream, int* status) {
  return answer(status, static_cast<int>(is_capturing(stream)));
}

int cudaStreamGetCaptureInfo(Stream stream, int* status, unsigned long long* id) {
  if (id != nullptr) *id = 1;
  return cudaStreamIsCapturing(stream, status);
}

int cudaThreadExchangeStreamCaptureMode(int* mode) {
  exchange_capture_mode(mode);
  return 0;
}

int cudaGraphGetNodes(void* /*graph*/, void* /*nodes*/, std::size_t* count) {
  *count = 1;
  return 0;
}

int cudaGraphInstantiateWithFlags(void** runnable, void* graph, unsigned long long /*flags*/) {
  *runnable = graph;
  return 0;
}

int cudaGraphLaunch(void* graph, Stream stream) {
  return replay(graph, stream);
}

int stub_is_pinned(const void* address) {
  return static_cast<int>(pinned_at(address));
}

void stub_mute(bool on) {
  is_muted = on;
}
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace cuda_stub
