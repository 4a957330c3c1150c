// The answers that need the runtime's own structs. It is plain C++. The card is an H100.

#include <cuda_runtime_api.h>

#include <cstring>

extern "C" {

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int /*device*/) {
  *card = {};
  std::strcpy(card->name, "Stub");
  card->major = 9;
  card->multiProcessorCount = 132;
  card->warpSize = 32;
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024;
  card->maxThreadsDim[2] = 64;
  card->maxThreadsPerMultiProcessor = 2048;
  card->maxBlocksPerMultiProcessor = 32;
  card->maxGridSize[0] = 2147483647;
  card->maxGridSize[1] = card->maxGridSize[2] = 65535;
  card->regsPerMultiprocessor = card->regsPerBlock = 65536;
  card->totalGlobalMem = 80ULL << 30;
  card->sharedMemPerBlock = 48 << 10;
  card->sharedMemPerBlockOptin = 227 << 10;
  card->sharedMemPerMultiprocessor = 228 << 10;
  card->l2CacheSize = 50 << 20;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp card;
  cudaGetDeviceProperties(&card, device);
  // clang-format off
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = card.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = card.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = card.multiProcessorCount; break;
    case cudaDevAttrMaxGridDimX: *value = card.maxGridSize[0]; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = card.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = card.sharedMemPerBlockOptin; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = card.sharedMemPerMultiprocessor; break;
    default: *value = card.maxThreadsPerBlock;
  }
  // clang-format on
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void* /*function*/) {
  *kernel = {};
  kernel->ptxVersion = kernel->binaryVersion = 90;
  kernel->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* memory, const void* /*address*/) {
  *memory = {};
  return cudaSuccess;
}
}
