// What the emulator's portable code needs in order to compile for both the GPU and the host.
#pragma once

#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define PORTABLE __device__ inline
#define OUTLINED __device__ __noinline__
#else
#define PORTABLE inline
#define OUTLINED inline
#endif

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;

template <typename T>
struct alignas(16) Four {
  T at[4];
};

PORTABLE u32 field(u64 word, u32 first, u32 count) { return word >> first & ((1u << count) - 1); }

PORTABLE float as_float(u32 bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Reports a fault of the instruction at `site`, and returns false. The instruction is then
// skipped and the kernel goes on. `text` is a Python format string for the values.
OUTLINED bool fail(u32 site, const char* text, u64 x = 0, u64 y = 0, u64 z = 0);
