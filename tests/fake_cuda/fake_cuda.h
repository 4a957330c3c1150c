#pragma once

#include <cstddef>
#include <functional>

// A test-only CUDA driver, whose streams are threads. It encodes what we assume of the real one,
// so it can show that the product follows those assumptions, but not that they hold.

namespace fake_cuda {

inline constexpr int kDevices = 2;

/// An address that faults if the host reads it.
void* allocate(std::size_t size);
/// Where the host can read that memory.
void* readable(const void* address);

void* stream_handle(int stream);
void enqueue(int stream, std::function<void()> work);
/// A wait of torch's, which is not counted. Returns the context's sticky error.
int drain(int stream);
void kill_context(int error);

}  // namespace fake_cuda
