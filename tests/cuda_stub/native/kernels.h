#pragma once

#include <string>

#include "tests/cuda_stub/native/card.h"

// Runs our own kernels on the host, one thread after another in a shuffled order.

namespace cuda_stub {

struct Kernel;

/// Builds, with the host's compiler, the source that NVRTC has made this cubin of. Null if it
/// cannot.
void* load_module(const char* cubin);
const Kernel* find_kernel(void* module, const std::string& name);

/// Counts the launch and the bytes that it is to read, and queues it.
int launch(const Kernel& kernel, unsigned blocks, unsigned threads, const void* args,
           Stream stream);

}  // namespace cuda_stub
