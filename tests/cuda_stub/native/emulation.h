// Put in front of a kernel's source, so that the host's compiler can build it.

#pragma once

#include <string.h>  // NOLINT(modernize-deprecated-headers)

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __device__
#define __host__
#define __global__

struct Dimension {
  unsigned x;
};

inline Dimension threadIdx, blockIdx, blockDim, gridDim;

extern "C" void stub_trap();

inline void __threadfence() {}
inline void __threadfence_system() {}
inline void __trap() {
  stub_trap();
}
// NOLINTEND(bugprone-reserved-identifier)

// One thread runs at a time.
using AtomicWord = unsigned long long;

inline AtomicWord atomicExch(AtomicWord* word, AtomicWord value) {
  const AtomicWord old = *word;
  *word = value;
  return old;
}
inline AtomicWord atomicAdd(AtomicWord* word, AtomicWord value) {
  return atomicExch(word, *word + value);
}
inline AtomicWord atomicMax(AtomicWord* word, AtomicWord value) {
  return atomicExch(word, *word > value ? *word : value);
}
inline AtomicWord atomicCAS(AtomicWord* word, AtomicWord expected, AtomicWord value) {
  return atomicExch(word, *word == expected ? value : *word);
}

template <class Args>
void run_thread(void (*kernel)(Args), const void* args, const unsigned* place) {
  threadIdx.x = place[0];
  blockIdx.x = place[1];
  blockDim.x = place[2];
  gridDim.x = place[3];
  kernel(*static_cast<const Args*>(args));
}
