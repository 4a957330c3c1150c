// The part of the driver that we and torch call.

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <vector>

#include "tests/cuda_stub/native/kernels.h"

namespace cuda_stub {
namespace {

constexpr int kNoDevice = 100;
constexpr int kInvalidContext = 201;
constexpr int kNotFound = 500;

thread_local std::vector<void*> contexts;

// The error that a call gives: one that a test has asked for, or that of a dead context.
int refusal(const char* call) {
  if (const auto planted = static_cast<int>(setting(call))) return planted;
  return contexts.empty() ? kInvalidContext : sticky_error();
}

}  // namespace

extern "C" {

// NVRTC looks for a driver too, and crashes on one that it can start.
int cuInit(unsigned /*flags*/) {
  return kNoDevice;
}
int cuGetExportTable(const void** /*table*/, const void* /*id*/) {
  return 1;
}

int cuGetErrorName(int /*error*/, const char** name) {
  *name = "CUDA_ERROR_OF_THE_STUB";
  return 0;
}

int cuGetErrorString(int error, const char** text) {
  return cuGetErrorName(error, text);
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return static_cast<int>(setting("cuDeviceGet"));
}

int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  const int capability = setting("capability") != 0 ? static_cast<int>(setting("capability")) : 90;
  *value = attribute == 75   ? capability / 10
           : attribute == 76 ? capability % 10
                             : static_cast<int>(setting("no_host_register") == 0);
  return 0;
}

int cuDevicePrimaryCtxRetain(std::intptr_t* context, int device) {
  *context = device + 1;
  return 0;
}

int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = contexts.empty() ? nullptr : contexts.back();
  return 0;
}

int cuCtxSetCurrent(void* context) {
  contexts = {context};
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

int cuThreadExchangeStreamCaptureMode(int* mode) {
  exchange_capture_mode(mode);
  return 0;
}

int cuStreamSynchronize(Stream stream) {
  ++setting("our_waits");
  if (const int error = unsafe_call()) return error;
  return contexts.empty() ? kInvalidContext : wait_for(stream);
}

int cuStreamQuery(Stream stream) {
  constexpr int kNotReady = 600;
  if (const int error = unsafe_call()) return error;
  return is_idle(stream) ? refusal(__func__) : kNotReady;
}

int cuCtxSynchronize() {
  ++setting("our_waits");
  if (const int error = unsafe_call()) return error;
  return contexts.empty() ? kInvalidContext : wait_for_all();
}

int cuStreamIsCapturing(Stream stream, int* status) {
  *status = static_cast<int>(is_capturing(stream));
  return 0;
}

int cuModuleLoadData(void** module, const char* cubin) {
  *module = load_module(cubin);  // It is null for what torch has compiled, which is not to run.
  return *module == nullptr ? 0 : refusal(__func__);
}

int cuModuleGetFunction(const Kernel** kernel, void* module, const char* name) {
  *kernel = module == nullptr ? nullptr : find_kernel(module, name);
  if (!std::string_view(name).starts_with("torchblame")) return 0;
  load_kernel(*kernel);  // The driver's own interface loads a kernel as it is looked up.
  return *kernel == nullptr ? kNotFound : refusal(__func__);
}

int cuMemAlloc_v2(void** address, std::size_t size) {
  if (const int error = unsafe_call()) return error;
  *address = allocate(size);
  std::memset(readable(*address), 0xcd, size);
  return refusal(__func__);
}

int cuMemsetD8_v2(void* address, unsigned char value, std::size_t size) {
  enqueue(nullptr, [=] { std::memset(readable(address), value, size); });
  return refusal(__func__);
}

int cuMemHostRegister_v2(void* /*host*/, std::size_t /*size*/, unsigned /*flags*/) {
  return refusal(__func__);
}

int cuMemHostAlloc(void** host, std::size_t size, unsigned /*flags*/) {
  *host = std::malloc(size);  // NOLINT(*-no-malloc)
  return refusal(__func__);
}

int cuMemHostGetDevicePointer_v2(void** device, void* host, unsigned /*flags*/) {
  *device = host;
  return refusal(__func__);
}

int cuLaunchKernel(const Kernel* kernel, unsigned blocks, unsigned, unsigned, unsigned threads,
                   unsigned, unsigned, unsigned, Stream stream, void** arguments, void**) {
  if (kernel == nullptr) return sticky_error();
  if (const int error = refusal(__func__)) return error;
  return launch(*kernel, blocks, threads, arguments[0], stream);
}
}

}  // namespace cuda_stub
