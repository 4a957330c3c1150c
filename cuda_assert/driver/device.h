#pragma once

#include <c10/core/Device.h>

#include <cstddef>
#include <string>

#include "cuda_assert/driver/driver.h"
#include "cuda_assert/kernels/kernel_abi.h"

namespace torchblame::detail {

using Stream = CUstream_st*;
using Kernel = CUfunc_st*;

/// Host pages that a device can write, at the address that each of them uses.
struct MappedPages {
  void* host;
  void* device;
};

/// Our share of one card. It is made once, and never freed.
class Device {
 public:
  explicit Device(c10::DeviceIndex index);

  c10::DeviceIndex index() const { return index_; }
  Kernel load(const std::string& source, const char* name) const;
  MappedPages map_pages(std::size_t size) const;
  void* allocate_zeros(std::size_t size) const;

  /// Launches enough threads for `work` items, with the one argument at `args`.
  void launch(Kernel kernel, Stream stream, abi::Index work, void* args) const;
  void launch_blocks(Kernel kernel, Stream stream, unsigned blocks, unsigned threads,
                     void* args) const;
  void wait_for(Stream stream) const;
  /// False too if the stream has failed, which a wait then tells.
  bool has_finished(Stream stream) const;
  void wait_for_all() const;

  Kernel check = nullptr;
  Kernel check_indices = nullptr;
  Kernel check_finite = nullptr;
  Kernel scan_few = nullptr;
  Kernel scan_many = nullptr;
  Kernel scan_strided = nullptr;

 private:
  int attribute(int which) const;
  CUmod_st* load_module(const std::string& source) const;

  c10::DeviceIndex index_;
  int handle_ = 0;
  CUctx_st* context_ = nullptr;
};

/// While this lives, a wait or an allocation on this thread does not spoil a capture on another.
class RelaxedCapture {
 public:
  RelaxedCapture();
  ~RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  int (*exchange_)(int*);
  int mode_ = kRelaxedCapture;
};

/// torch's current stream on a device.
Stream current_stream(c10::Device device);

bool is_capturing(Stream stream);

}  // namespace torchblame::detail
