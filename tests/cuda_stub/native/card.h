#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

// A card as we assume one to be. It can show that the product follows those assumptions, but not
// that they hold.

namespace cuda_stub {

using Work = std::function<void()>;
using Stream = const void*;

inline constexpr int kDevices = 2;
inline constexpr int kLaunchFailed = 719;

/// What a test has set, or what has been counted, under this name.
std::atomic<long>& setting(const std::string& name);

/// Device memory lies at addresses that fault if the host reads them.
void* allocate(std::size_t size);
void release(void* address);
/// Where the stub can read that memory. Any other address stays as it is.
void* readable(const void* address);

/// Some bytes of device memory, at the addresses where the stub can read them.
using Bytes = std::span<const char>;

/// Work runs as late as it may: only once a wait depends on it. The result is the sticky error.
int enqueue(Stream stream, Work work, std::vector<Bytes> written = {});
int wait_for(Stream stream);
int wait_for_all();
bool is_idle(Stream stream);

/// An event stands for all that a stream had been given when it was recorded.
void record_event(const void* event, Stream stream);
bool has_happened(const void* event);
int wait_for_event(const void* event);
int enqueue_wait(Stream stream, const void* event);

/// The running work reads these bytes. That counts under "races" if earlier work on another stream
/// has yet to write them.
void note_read(Bytes bytes);

/// CUDA loads a kernel at its first launch, and has been seen to wait for the device then.
void load_kernel(const void* kernel);

int sticky_error();
void kill_context(int error);

/// The error of a call that torch's captures forbid on any thread, unless that has relaxed its
/// mode.
int unsafe_call();
void exchange_capture_mode(int* mode);
bool is_capturing(Stream stream);
void begin_capture(Stream stream);
int end_capture(void** graph);
int replay(const void* graph, Stream stream);

}  // namespace cuda_stub
