// Gives a CPU-only torch "cuda" tensors that live on the fake driver. Load it before torch.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstdlib>
#include <cstring>

#include "tests/fake_cuda/fake_cuda.h"

namespace {

constexpr int kDeviceSideAssert = 710;

thread_local c10::DeviceIndex current_device = 0;
thread_local int current_stream = 0;

void wait_for_stream(int stream = current_stream) {
  const int error = fake_cuda::drain(stream);
  TORCH_CHECK(error != kDeviceSideAssert, "CUDA error: device-side assert triggered");
  TORCH_CHECK(error != 700, "CUDA error: an illegal memory access was encountered");
  TORCH_CHECK(error == 0, "CUDA error: unspecified launch failure");
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {c10::kCUDA, std::exchange(current_device, device.index())};
  }
  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::UNSAFE, device, current_stream);
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return c10::Stream(c10::Stream::UNSAFE, stream.device(),
                       std::exchange(current_stream, stream.id()));
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return fake_cuda::stream_handle(static_cast<int>(stream.id()));
  }
  c10::DeviceIndex deviceCount() const noexcept override { return fake_cuda::kDevices; }
  void record(void**, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    fake_cuda::drain(static_cast<int>(stream.id()));
  }
  void block(void*, const c10::Stream&) const override {}
  void destroyEvent(void*, c10::DeviceIndex) const noexcept override {}
};

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t size) override {
    return {fake_cuda::allocate(size), c10::Device(c10::kCUDA, current_device)};
  }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    std::memcpy(fake_cuda::readable(to), fake_cuda::readable(from), size);
  }
};

Allocator allocator;
constexpr c10::DispatchKeySet kCudaKeys(c10::DispatchKey::CUDA);

// The same elements, as a CPU tensor.
at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  at::Tensor alias =
      at::from_blob(tensor.numel() == 0 ? nullptr : fake_cuda::readable(tensor.const_data_ptr()),
                    tensor.sizes(), tensor.strides(), tensor.options().device(c10::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

at::Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> type,
                 std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool>,
                 std::optional<c10::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, kCudaKeys, c10::dtype_or_default(type),
                                   format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<c10::ScalarType> type, std::optional<c10::Layout>,
                         std::optional<c10::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, kCudaKeys,
                                           c10::dtype_or_default(type));
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef size,
                         std::optional<c10::MemoryFormat>) {
  if (self.sizes() == size) return self;  // NOLINT(*-from-parameter)
  c10::TensorImpl* impl = self.unsafeGetTensorImpl();
  impl->set_sizes_contiguous(size);
  const auto needed =
      static_cast<std::size_t>(self.storage_offset() + self.numel()) * self.itemsize();
  if (needed > self.storage().nbytes()) {
    const c10::DeviceGuard guard(self.device());
    self.storage().set_data_ptr_noswap(allocator.allocate(needed));
    self.storage().set_nbytes(needed);
  }
  return self;  // NOLINT(*-from-parameter)
}

at::Tensor& copy(at::Tensor& self, const at::Tensor& source, bool /*non_blocking*/) {
  wait_for_stream();
  on_host(self).copy_(on_host(source));
  return self;
}

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  at::Tensor written = target;
  return copy(written, source, non_blocking);
}

at::Tensor copy_from_and_resize(const at::Tensor& source, const at::Tensor& target) {
  return copy_from(source, resize(target, source.sizes(), std::nullopt), false);
}

// The one op that runs behind the host, for the tests of order.
at::Tensor& fill(at::Tensor& self, const c10::Scalar& value) {
  at::Tensor element = at::zeros({}, self.options().device(c10::kCPU)).fill_(value);
  if (!self.is_contiguous()) return copy(self, element, false);
  const std::string bytes(static_cast<const char*>(element.const_data_ptr()), self.itemsize());
  fake_cuda::enqueue(current_stream, [bytes, count = self.numel(), at = on_host(self).data_ptr()] {
    for (std::int64_t i = 0; i < count; ++i) {
      bytes.copy(static_cast<char*>(at) + (i * std::ssize(bytes)), bytes.size());
    }
  });
  return self;
}

// The fallback would lose the running statistics, whose write the schema does not declare.
void batch_norm(const c10::OperatorHandle& op, c10::Stack* stack) {
  wait_for_stream();
  for (c10::IValue& value : *stack) {
    if (value.isTensor() && value.toTensor().defined()) value = on_host(value.toTensor());
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (c10::IValue& value : *stack) value = value.toTensor().to(c10::kCUDA);
}

c10::IValue with_zero_indices(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined() &&
      value.toTensor().scalar_type() == c10::kLong) {
    return at::zeros(value.toTensor().sizes(), c10::kLong).to(value.toTensor().device());
  }
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) list.set(i, with_zero_indices(list.get(i)));
  return list;
}

// As on a real card, a bad index lets its own op return, and fails the next.
void fallback(const c10::OperatorHandle& op, c10::Stack* stack) {
  c10::Stack arguments = *stack;
  try {
    at::native::cpu_fallback(op, stack);
  } catch (const c10::Error& error) {
    if (error.msg().find("out of ") == std::string::npos) throw;
    for (c10::IValue& argument : arguments) argument = with_zero_indices(argument);
    *stack = arguments;
    at::native::cpu_fallback(op, stack);
    fake_cuda::kill_context(kDeviceSideAssert);
  }
}

}  // namespace

namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs /*unused*/) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex /*index*/) const override { return true; }
  DeviceIndex deviceCount() const override { return fake_cuda::kDevices; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  long versionCUDART() const override {
    return std::getenv("WITHOUT_NVRTC") != nullptr ? 99000 : 13000;
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  c10::SetAllocator(c10::kCUDA, &allocator);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("copy_", copy);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("fill_.Scalar", fill);
  library.impl("native_batch_norm", torch::CppFunction::makeFromBoxedFunction<batch_norm>());
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<fallback>());
}

extern "C" void fake_cuda_use_stream(int stream) {
  current_stream = stream;
}
