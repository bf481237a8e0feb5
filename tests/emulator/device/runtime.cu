// The functions that translated PTX calls in place of Blackwell's instructions.

#include "tensor_core.h"

#define ENTRY extern "C" __device__ __noinline__

constexpr u32 SLOTS = 320, RECORDS = 1024;
constexpr u64 STALL_NS = 3'000'000'000, LAST_WORDS_NS = 500'000'000;
constexpr u32 PAUSE_NS = 250, PATIENCE = 2000;  // pauses before an issuer computes its MMA alone

// What a resident CTA borrows. SM ids will not do as an index, since preemption moves CTAs.
struct Slot {
  alignas(16) u32 cells[LANES * COLUMNS];
  Scratch scratch;
};

struct Arena {
  u32 faults;
  u64 progress;  // when an MMA last finished
  u32 taken[SLOTS];
  Slot slots[SLOTS];
};
static_assert(sizeof(Arena) <= 128 << 20, "hopper.py allocates this much");

// In host memory, so that it can be read after a trap.
struct Record {
  u64 values[3];
  u32 site, cta, thread;
  char text[124];
};
static_assert(sizeof(Record) == 160, "hopper.py reads this layout");

// The loader overwrites these two markers, in the cubin, with the arena's and the log's address.
__device__ volatile u64 emulator_addresses[2] = {0xA7E4A0DD7E55C0DE, 0x106A0DD7E55C0DE5};

// A CTA's own state. Kernels may use all of their shared memory, so it lives in the part that the
// system reserves, where cooperative groups would keep their scratch.
struct State {
  u64 started;
  u32 slot, allocated, relinquished, exited, stalled_warps;
  u32 allocations, peer_allocations;
  u32 relay_lock, relay_phase, relay_bytes;
  u32 core_lock, job_status, job_site, job_ctas;
  Mma job;
};
static_assert(sizeof(State) + 8 <= 256, "with the relay's barrier, it must fit that scratch");

enum JobStatus : u32 { DONE, OFFERED, TAKEN };

#define SPECIAL(name)                                    \
  __device__ inline u32 name() {                         \
    u32 value;                                           \
    asm("mov.u32 %0, %%" #name ";" : "=r"(value));       \
    return value;                                        \
  }
SPECIAL(cluster_ctarank)
SPECIAL(cluster_nctarank)
SPECIAL(total_smem_size)
SPECIAL(reserved_smem_offset_1)

__device__ inline u64 now() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ inline u32 thread() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}
__device__ inline u32 block() {
  return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
}

__device__ inline u32 in_cta(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ inline u32 rank_of(u32 address) {
  u32 rank;
  asm("getctarank.shared::cluster.u32 %0, %1;" : "=r"(rank) : "r"(address));
  return rank;
}

template <typename T>
__device__ inline T* pointer(u32 address, u32 rank) {
  u64 generic;
  asm("cvta.shared::cluster.u64 %0, %1;" : "=l"(generic) : "l"(u64(in_cta(address, rank))));
  return reinterpret_cast<T*>(generic);
}

__device__ inline u32 state_address() { return (reserved_smem_offset_1() + 7) & ~7u; }
__device__ inline State& state(u32 rank = cluster_ctarank()) {
  return *pointer<State>(state_address(), rank);
}
__device__ inline u32 relay_barrier() {
  return in_cta(state_address() + sizeof(State), cluster_ctarank());
}
__device__ inline Arena& arena() { return *reinterpret_cast<Arena*>(emulator_addresses[0]); }

__device__ inline Cta cta(u32 rank = cluster_ctarank()) {
  const volatile State& theirs = state(rank);
  return {pointer<u8>(SHARED_START, rank) - SHARED_START, SHARED_START + total_smem_size(),
          arena().slots[theirs.slot].cells, theirs.allocated};
}

OUTLINED bool fail(u32 site, const char* text, u64 x, u64 y, u64 z) {
  u32 index = atomicAdd(&arena().faults, 1);
  if (index >= RECORDS) return false;
  Record& record = reinterpret_cast<Record*>(emulator_addresses[1])[index];
  record.values[0] = x, record.values[1] = y, record.values[2] = z;
  record.site = site, record.cta = block(), record.thread = thread();
#pragma unroll 1
  for (u32 i = 0; text[i] && i < sizeof record.text; ++i) record.text[i] = text[i];
  __threadfence_system();
  return false;
}

// The fences also make this SM's L1 cache forget tensor memory that another SM has written.
__device__ inline void lock(u32& word) {
  while (atomicExch(&word, 1)) __nanosleep(PAUSE_NS);
  __threadfence();
}
__device__ inline void unlock(u32& word) {
  __threadfence();
  atomicExch(&word, 0);
}

__device__ inline bool in_cluster(u32 site, u32 mask) {
  return (mask && !(mask >> cluster_nctarank())) ||
         fail(site, "CTA mask {:#b} does not fit a cluster of {}", mask, cluster_nctarank());
}

// The rank of the first CTA of the one or two that an instruction acts on.
__device__ inline u32 first_of(u32 ctas) { return cluster_ctarank() & ~(ctas - 1); }
__device__ inline bool has_group(u32 site, u32 ctas) {
  return cluster_nctarank() % ctas == 0 ||
         fail(site, "cta_group::2 in a cluster of {}", cluster_nctarank());
}

ENTRY void emulate_enter() {
  if (thread() == 0) {
    u32 slot = block() % SLOTS;
    while (atomicExch(&arena().taken[slot], 1)) slot = (slot + 1) % SLOTS;
    state() = {now(), slot};
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1;"
        "fence.mbarrier_init.release.cluster;"
        "fence.proxy.async;" ::"r"(relay_barrier())
        : "memory");
    __threadfence();
  }
}

ENTRY void emulate_exit(u32 site) {
  __threadfence_block();
  if (atomicAdd(&state().exited, 1) + 1 < blockDim.x * blockDim.y * blockDim.z) return;
  __threadfence();
  const volatile State& mine = state();
  if (mine.allocated)
    fail(site, "leaked {} columns of tensor memory", UNIT * __popc(mine.allocated));
  atomicExch(&arena().taken[mine.slot], 0);
}

PORTABLE void Team::sync() const {
  if (size > 1) __syncwarp();
}

__device__ inline u32 job_status() { return *static_cast<volatile u32*>(&state().job_status); }
__device__ inline bool take_job() {
  return atomicCAS(&state().job_status, OFFERED, TAKEN) == OFFERED;
}

OUTLINED void run_job(Team team) {
  __threadfence();
  const State& mine = state();
  u32 first = first_of(mine.job_ctas);
  Cta group[2] = {cta(first), cta(first + mine.job_ctas - 1)};
  mma(mine.job_site, team, group, mine.job_ctas, Mma(mine.job), arena().slots[mine.slot].scratch);
  __threadfence();
  team.sync();
  if (team.member == 0) atomicExch(&state().job_status, DONE);
  team.sync();
}

// One thread issues an MMA, but a warp that would only wait can compute it many times faster.
__device__ inline void help() {
  if (__activemask() != ~0u) return;
  u32 lane = thread() % 32;
  if (__any_sync(~0u, lane == 0 && job_status() == OFFERED && take_job())) run_job({lane, 32});
}

// Follows every wait that did not succeed. In a deadlock each warp says where it is, then traps.
ENTRY void emulate_waiting(u32 site, u32 barrier, u32 parity) {
  help();
  __nanosleep(PAUSE_NS);
  u64 time = now(), since = state().started;
  if (time < since + STALL_NS) return;
  since = max(since, *static_cast<volatile u64*>(&arena().progress));
  if (time < since + STALL_NS) return;
  u32 warp = 1u << thread() / 32;
  if (!(atomicOr(&state().stalled_warps, warp) & warp))
    fail(site, "deadlock on the barrier at {:#x}, waiting for parity {}; it holds {:#018x}",
         barrier & 0xFFFFFF, parity, *pointer<volatile u64>(barrier, cluster_ctarank()));
  if (time > since + STALL_NS + LAST_WORDS_NS) __trap();
}

// Takes the highest free columns, so that a kernel that ignores the returned address is caught.
__device__ inline u32 reserve(u32 site, u32 count) {
  if (count < UNIT || count > COLUMNS || count & (count - 1))
    fail(site, "cannot allocate {} columns", count);
  else if (state().relinquished)
    fail(site, "allocation after relinquish_alloc_permit");
  else {
    for (int column = COLUMNS - count; column >= 0; column -= count)
      if (!(state().allocated & units(column, count))) {
        atomicOr(&state().allocated, units(column, count));
        return column;
      }
    fail(site, "no {} columns are free (32-column units {:#06x})", count, state().allocated);
  }
  return COLUMNS;
}

// A pair allocates together. Once this returns, the leader may write to either CTA's columns.
__device__ inline void meet_peer(u32 site) {
  if (thread() % 32 == 0) {
    u32 count = ++state().allocations;
    atomicAdd(&state(cluster_ctarank() ^ 1).peer_allocations, 1);
    while (*static_cast<volatile u32*>(&state().peer_allocations) < count)
      emulate_waiting(site, state_address(), 0);
  }
  __syncwarp();
  __threadfence();
}

ENTRY void emulate_alloc(u32 site, u32 ctas, u32 destination, u32 count) {
  u32 lane = thread() % 32, column = COLUMNS;
  if (lane == 0 && has_group(site, ctas)) column = reserve(site, count);
  column = __shfl_sync(~0u, column, 0);
  u32* cells = cta().cells + column;
  if (column < COLUMNS)
    for (u32 row = 0; row < LANES; ++row)
#pragma unroll 1
      for (u32 i = 4 * lane; i < count; i += 4 * 32)
        *reinterpret_cast<Four<u32>*>(cells + row * COLUMNS + i) = {POISON, POISON, POISON, POISON};
  if (lane == 0) *pointer<u32>(destination, cluster_ctarank()) = column;
  __threadfence();
  __syncwarp();
  if (ctas == 2 && column < COLUMNS) meet_peer(site);
}

ENTRY void emulate_dealloc(u32 site, u32 address, u32 count) {
  __syncwarp();
  if (thread() % 32 == 0) {
    if (!count || (address | count) % UNIT)
      fail(site, "cannot free {} columns at {:#x}", count, address);
    else if (owns_all_lanes(site, cta(), address, count))
      atomicAnd(&state().allocated, ~units(address, count));
  }
  __syncwarp();
}

ENTRY void emulate_relinquish() {
  __syncwarp();
  state().relinquished = 1;
}

ENTRY void emulate_mma(u32 site, u32 ctas, u32 kind, u32 block_size, u32 d, u64 a, u64 b,
                       u32 instruction, u32 a_scales, u32 b_scales, u32 disabled, u32 accumulate) {
  if (disabled) fail(site, "disabled output lanes are not emulated");
  if (disabled || !has_group(site, ctas)) return;
  lock(state().core_lock);
  state().job = {a, b, d, instruction, a_scales, b_scales, accumulate, block_size, Kind(kind)};
  state().job_site = site, state().job_ctas = ctas;
  __threadfence();
  atomicExch(&state().job_status, OFFERED);
  for (u32 pauses = 0; job_status() != DONE; ++pauses) {
    __nanosleep(PAUSE_NS);
    if (pauses == PATIENCE && take_job()) run_job({0, 1});
  }
  *static_cast<volatile u64*>(&arena().progress) = now();
  unlock(state().core_lock);
}

ENTRY void emulate_cp(u32 site, u32 ctas, u32 address, u64 descriptor) {
  if (!has_group(site, ctas)) return;
  lock(state().core_lock);
#pragma unroll 1
  for (u32 i = 0; i < ctas; ++i) copy(site, cta(first_of(ctas) + i), address, descriptor);
  unlock(state().core_lock);
}

// Every earlier MMA and copy has already finished, so a commit is only an arrival.
ENTRY void emulate_commit(u32 site, u32 barrier, u32 multicast, u32 mask) {
  if (!multicast) mask = 1 << rank_of(barrier);
  if (!in_cluster(site, mask)) return;
#pragma unroll 1
  for (; mask; mask &= mask - 1)
    asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(
                     in_cta(barrier, __ffs(mask) - 1))
                 : "memory");
}

// The loads themselves are inline, from the address that this returns.
ENTRY const u32* emulate_ld(u32 site, u32 address, u32 columns) {
  if (__shfl_sync(~0u, address, 0) != address)
    fail(site, "the threads of a warp give different addresses, such as {:#x}", address);
  Cta mine = cta();
  const u32* first = mine.cells + first_cell(site, mine, thread(), address, columns);
  __syncwarp();
  return first;
}

// With cta_group::2, a TMA load may signal the barrier of the destination's peer. Hopper's cannot.
// So the load goes to the caller's own CTA, on the barrier that this returns, and is then relayed.
ENTRY u32 emulate_relay_begin(u32 site, const u32* map) {
  lock(state().relay_lock);
  u32 bytes = state().relay_bytes = box_bytes(map);
  if (!bytes) fail(site, "tensor map {:#010x}: Hopper lacks its element type", map[2]);
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(relay_barrier()),
               "r"(bytes)
               : "memory");
  return relay_barrier();
}

ENTRY void emulate_relay_end(u32 site, u32 destination, u32 barrier, u32 multicast, u32 mask) {
  u32 rank = cluster_ctarank(), bytes = state().relay_bytes, phase = state().relay_phase, done = 0;
  while (!done) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(relay_barrier()), "r"(phase)
        : "memory");
    if (!done) emulate_waiting(site, relay_barrier(), phase);
  }
  state().relay_phase = phase ^ 1;
  unlock(state().relay_lock);

  if (!multicast) mask = 1 << rank_of(destination);
  if (!has_group(site, 2) || !in_cluster(site, mask)) return;
  if (!(mask >> rank & 1)) fail(site, "a load that skips the issuing CTA is not emulated");
  if (!multicast && rank_of(barrier) / 2 != rank / 2)
    fail(site, "the barrier is in CTA {}, outside the pair of CTA {}", rank_of(barrier), rank);
  // All copies come first: once this CTA's own bytes are signalled, others may overwrite them.
  const auto* from = pointer<Four<u32>>(destination, rank);
#pragma unroll 1
  for (u32 rest = mask & ~(1 << rank); rest; rest &= rest - 1) {
    auto* to = pointer<Four<u32>>(destination, __ffs(rest) - 1);
    for (u32 i = 0; i < bytes / CHUNK; ++i) to[i] = from[i];
  }
  asm volatile("fence.proxy.async;" ::: "memory");
  __threadfence();
  // In each receiver's pair, the signal goes to the CTA that is even or odd as the barrier's is.
#pragma unroll 1
  for (; mask; mask &= mask - 1)
    asm volatile("mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], %1;" ::"r"(
                     in_cta(barrier, (__ffs(mask) - 1 & ~1) | (rank_of(barrier) & 1))),
                 "r"(bytes)
                 : "memory");
}
