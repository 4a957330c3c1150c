#include "cuda_assert/driver/device.h"

#include <c10/core/Stream.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "cuda_assert/driver/compile.h"
#include "cuda_assert/kernels/kernel_sources.h"

namespace torchblame::detail {
namespace {

constexpr abi::Index kBlockThreads = 256;
constexpr abi::Index kMaxBlocks = 1024;
constexpr abi::Index kItemsPerThread = 16;

// A launch on the null stream goes to whichever context is current.
class InContext {
 public:
  explicit InContext(CUctx_st* wanted) {
    CUctx_st* current = nullptr;
    TORCHBLAME_CUDA(cuCtxGetCurrent, &current);
    if (current == wanted) return;
    TORCHBLAME_CUDA(cuCtxPushCurrent_v2, wanted);
    pop_ = driver().cuCtxPopCurrent_v2;
  }
  ~InContext() {
    CUctx_st* popped = nullptr;
    if (pop_ != nullptr) pop_(&popped);
  }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;

 private:
  int (*pop_)(CUctx_st**) = nullptr;
};

Kernel kernel_in(CUmod_st* module, const char* name) {
  Kernel kernel = nullptr;
  TORCHBLAME_CUDA(cuModuleGetFunction, &kernel, module, name);
  return kernel;
}

void* as_pointer(unsigned long long address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

RelaxedCapture::RelaxedCapture() : exchange_(driver().cuThreadExchangeStreamCaptureMode) {
  if (exchange_(&mode_) != 0) exchange_ = nullptr;
}

RelaxedCapture::~RelaxedCapture() {
  if (exchange_ != nullptr) exchange_(&mode_);
}

Device::Device(c10::DeviceIndex index) : index_(index) {
  TORCHBLAME_CUDA(cuDeviceGet, &handle_, index);
  TORCHBLAME_CUDA(cuDevicePrimaryCtxRetain, &context_, handle_);
  const InContext current(context_);
  CUmod_st* module = nullptr;
  try {
    module = load_module(std::string(kElementwiseSource).append(kKernelsSource));
  } catch (const CompileError& error) {
    throw GpuFault(std::string("our kernels do not compile: ") + error.what());
  }
  check = kernel_in(module, "torchblame_check");
  check_indices = kernel_in(module, "torchblame_check_indices");
  check_finite = kernel_in(module, "torchblame_check_finite");
  scan_few = kernel_in(module, "torchblame_scan_few");
  scan_many = kernel_in(module, "torchblame_scan_many");
  scan_strided = kernel_in(module, "torchblame_scan_strided");
}

int Device::attribute(int which) const {
  int value = 0;
  TORCHBLAME_CUDA(cuDeviceGetAttribute, &value, which, handle_);
  return value;
}

CUmod_st* Device::load_module(const std::string& source) const {
  const std::string cubin =
      compile_for_device(source, (10 * attribute(kCapabilityMajor)) + attribute(kCapabilityMinor));
  CUmod_st* module = nullptr;
  TORCHBLAME_CUDA(cuModuleLoadData, &module, cubin.data());
  return module;
}

Kernel Device::load(const std::string& source, const char* name) const {
  const InContext current(context_);
  return kernel_in(load_module(source), name);
}

MappedPages Device::map_pages(std::size_t size) const {
  const InContext current(context_);
  void* host = nullptr;
  if (attribute(kHostRegisterSupported) != 0) {
    // Our own mapping, which a dead context cannot take away, and which a fork does not detach.
    host = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (host == MAP_FAILED) throw GpuFault("no memory for the mailbox");
    madvise(host, size, MADV_DONTFORK);
    std::memset(host, 0, size);
    if (driver().cuMemHostRegister_v2(host, size, kPortableAndMapped) != 0)
      munmap(std::exchange(host, nullptr), size);
  }
  if (host == nullptr) {
    TORCHBLAME_CUDA(cuMemHostAlloc, &host, size, kPortableAndMapped);
    std::memset(host, 0, size);
  }
  unsigned long long device = 0;
  TORCHBLAME_CUDA(cuMemHostGetDevicePointer_v2, &device, host, 0);
  return {host, as_pointer(device)};
}

void* Device::allocate_zeros(std::size_t size) const {
  const InContext current(context_);
  unsigned long long address = 0;
  TORCHBLAME_CUDA(cuMemAlloc_v2, &address, size);
  TORCHBLAME_CUDA(cuMemsetD8_v2, address, 0, size);
  wait_for(nullptr);  // torch's streams do not wait for the null stream by themselves.
  return as_pointer(address);
}

void Device::launch(Kernel kernel, Stream stream, abi::Index work, void* args) const {
  const abi::Index threads = (work + kItemsPerThread - 1) / kItemsPerThread;
  const auto block = static_cast<unsigned>(std::clamp<abi::Index>(threads, 1, kBlockThreads));
  const auto grid = static_cast<unsigned>(std::clamp<abi::Index>(threads / block, 1, kMaxBlocks));
  launch_blocks(kernel, stream, grid, block, args);
}

void Device::launch_blocks(Kernel kernel, Stream stream, unsigned blocks, unsigned threads,
                           void* args) const {
  std::array<void*, 1> arguments{args};
  const InContext current(context_);
  TORCHBLAME_CUDA(cuLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0, stream, arguments.data(),
                  nullptr);
}

void Device::wait_for(Stream stream) const {
  const RelaxedCapture relaxed;
  const InContext current(context_);
  TORCHBLAME_CUDA(cuStreamSynchronize, stream);
}

bool Device::has_finished(Stream stream) const {
  const RelaxedCapture relaxed;
  const InContext current(context_);
  return driver().cuStreamQuery(stream) == 0;
}

void Device::wait_for_all() const {
  const InContext current(context_);
  expect_success(driver().cuCtxSynchronize(), "cuCtxSynchronize");
}

Stream current_stream(c10::Device device) {
  return static_cast<Stream>(
      c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device).native_handle());
}

bool is_capturing(Stream stream) {
  int status = 0;
  // The null stream cannot be captured, and to ask about it needs a current context.
  if (stream != nullptr) TORCHBLAME_CUDA(cuStreamIsCapturing, stream, &status);
  return status != 0;
}

}  // namespace torchblame::detail
