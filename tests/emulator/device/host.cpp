// The emulator's portable code as a library for the CPU, so that it can be tested with no GPU.

#include <pthread.h>

#include <thread>

#include "tensor_core.h"

static Scratch scratch;
static pthread_barrier_t barrier;

void Team::sync() const { pthread_barrier_wait(&barrier); }

extern "C" {
void (*on_fault)(const char* text, u64 x, u64 y, u64 z);

void host_mma(const Cta* ctas, u32 count, const Mma* op) {
  constexpr u32 SIZE = 3;  // divides no tile evenly
  pthread_barrier_init(&barrier, nullptr, SIZE);
  std::thread team[SIZE];
  for (u32 i = 0; i < SIZE; ++i)
    team[i] = std::thread([=] { mma(0, {i, SIZE}, ctas, count, *op, scratch); });
  for (auto& member : team) member.join();
  pthread_barrier_destroy(&barrier);
}
bool host_copy(const Cta* cta, u32 address, u64 descriptor) {
  return copy(0, *cta, address, descriptor);
}
u32 host_first_cell(const Cta* cta, u32 thread, u32 address, u32 columns) {
  return first_cell(0, *cta, thread, address, columns);
}
u32 host_box_bytes(const u32* map) { return box_bytes(map); }
}

bool fail(u32, const char* text, u64 x, u64 y, u64 z) { return on_fault(text, x, y, z), false; }
