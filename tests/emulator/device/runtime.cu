// The functions that translated PTX calls in place of Blackwell's instructions.

#include "tensor_core.h"

#define ENTRY extern "C" __device__ __noinline__

constexpr u32 SLOTS = 320, RECORDS = 1024;
constexpr u64 STALL_NS = 3'000'000'000, LAST_WORDS_NS = 500'000'000;
constexpr u32 PAUSE_NS = 250;
constexpr u64 QUIET_NS = 30'000;        // the adversarial mode's wait for the kernel to get stuck
constexpr u64 PATIENCE_NS = 2'000'000;  // after which one thread computes an MMA alone
constexpr u32 QUEUE = 256, WARPS = 16;
constexpr u32 LAUNCHES = 64, RESIDENT_CLUSTERS = 2;  // under cluster launch control

// An instruction that was issued and has not taken effect.
struct Pending {
  enum What : u32 { MMA, COPY, COMMIT } what;
  u32 site, ctas, thread;
  Mma operands;  // a copy goes from `a` to `d`; a commit to the barrier `d` in the CTAs of `a`
};

// What a resident CTA borrows. SM ids will not do as an index, since preemption moves CTAs.
struct Slot {
  alignas(16) u32 cells[LANES * COLUMNS];
  Scratch scratch;
  Pending queue[QUEUE];
};

// A grid under cluster launch control. Its last CTA zeroes this again.
struct Launch {
  u32 drawn;  // clusters that have started or been cancelled
  u32 exited_ctas;
};

struct Arena {
  u32 faults, adversarial;  // hopper.py writes these two
  u64 progress;             // when an instruction last took effect
  u32 taken[SLOTS];
  Launch launches[LAUNCHES];
  Slot slots[SLOTS];
};
static_assert(sizeof(Arena) <= 136 << 20, "hopper.py allocates this much");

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
  u32 issue_lock, core_lock, issued, finished;  // of the queue
  u32 controlled, cluster;                      // under launch control, the cluster that this is
  u64 last_issue, last_effect;
  u64 loading[WARPS];  // the `columns` of each warp's loads since its last tcgen05.wait::ld
};
static_assert(sizeof(State) + 8 <= 256, "with the relay's barrier, it must fit that scratch");

template <typename T>
__device__ inline volatile T& fresh(T& value) {
  return value;
}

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

__device__ inline Launch& launch() {
  u64 grid;
  asm("mov.u64 %0, %%gridid;" : "=l"(grid));
  return arena().launches[grid % LAUNCHES];
}

ENTRY void emulate_exit(u32 site) {
  __threadfence_block();
  if (atomicAdd(&state().exited, 1) + 1 < blockDim.x * blockDim.y * blockDim.z) return;
  __threadfence();
  const volatile State& mine = state();
  if (mine.allocated)
    fail(site, "leaked {} columns of tensor memory", UNIT * __popc(mine.allocated));
  if (mine.issued != mine.finished)
    fail(site, "exited with {} tcgen05 instructions in flight", mine.issued - mine.finished);
  atomicExch(&arena().taken[mine.slot], 0);
  if (mine.controlled && atomicAdd(&launch().exited_ctas, 1) + 1 == gridDim.x)
    fresh(launch().drawn) = 0, fresh(launch().exited_ctas) = 0;
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Hopper cannot cancel a cluster. So each real one waits its turn, as if few fitted the GPU, and
// then plays the first that has neither started nor been cancelled. Returns the %ctaid.x that it
// plays, which lies outside the grid if none is left.
ENTRY u32 emulate_start(u32 site) {
  u32 size = cluster_nctarank(), real = blockIdx.x / size;
  sync_cluster();
  if (cluster_ctarank() == 0 && thread() == 0) {
    if (gridDim.y * gridDim.z > 1) fail(site, "launch control is emulated for 1-D grids only");
    while (fresh(launch().exited_ctas) / size + RESIDENT_CLUSTERS <= real) __nanosleep(PAUSE_NS);
    u32 cluster = atomicAdd(&launch().drawn, 1);
    for (u32 rank = 0; rank < size; ++rank)
      state(rank).controlled = 1, state(rank).cluster = cluster, state(rank).started = now();
  }
  sync_cluster();
  return fresh(state().cluster) * size + cluster_ctarank();
}

// The response holds a flag, and the cancelled cluster's first CTA. On Blackwell a request can fail
// while clusters are pending, so in the adversarial mode some do.
ENTRY void emulate_try_cancel(u32 site, u32 response, u32 barrier, u32 multicast) {
  u32 size = cluster_nctarank(), clusters = gridDim.x / size;
  bool spurious = fresh(arena().adversarial) && fresh(launch().drawn) % 4 == 3;
  u32 cluster = spurious ? clusters : atomicAdd(&launch().drawn, 1);
  u32 first = multicast ? 0 : cluster_ctarank(), end = multicast ? size : first + 1;
#pragma unroll 1
  for (u32 rank = first; rank < end; ++rank) {
    *pointer<Four<u32>>(response, rank) = {cluster < clusters, cluster * size, 0, 0};
    __threadfence();
    asm volatile("mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], 16;" ::"r"(
                     in_cta(barrier, rank))
                 : "memory");
  }
}

PORTABLE void Team::sync() const {
  if (size > 1) __syncwarp();
}

__device__ inline Pending& queued(u32 index) {
  return arena().slots[state().slot].queue[index % QUEUE];
}
__device__ inline u32 in_flight() { return fresh(state().issued) - fresh(state().finished); }

// Locks the queue's head if it is due. In the adversarial mode that is once nothing more is being
// issued, and so as late as can be. A whole warp computes an MMA many times faster than one thread.
OUTLINED bool take_next(bool whole_warp) {
  if (!in_flight()) return false;
  u64 issue = fresh(state().last_issue), effect = fresh(state().last_effect), time = now();
  if (fresh(arena().adversarial) && time < issue + QUIET_NS) return false;
  if (!whole_warp && time < max(issue, effect) + PATIENCE_NS) return false;
  if (atomicExch(&state().core_lock, 1)) return false;
  if (in_flight()) return true;
  atomicExch(&state().core_lock, 0);
  return false;
}

OUTLINED void run_next(Team team) {
  __threadfence();
  const Pending next = queued(fresh(state().finished));
  const Mma& op = next.operands;
  u32 first = first_of(next.ctas);
  if (next.what == Pending::MMA) {
    Cta group[2] = {cta(first), cta(first + next.ctas - 1)};
    mma(next.site, team, group, next.ctas, op, arena().slots[state().slot].scratch);
  } else if (next.what == Pending::COPY && team.member == 0) {
#pragma unroll 1
    for (u32 i = 0; i < next.ctas; ++i) copy(next.site, cta(first + i), op.d, op.a);
  }
  __threadfence();
  team.sync();
  if (team.member == 0) {
    fresh(arena().progress) = now(), fresh(state().last_effect) = now();
    atomicAdd(&state().finished, 1);
    if (next.what == Pending::COMMIT) {
      fresh(state().last_issue) = now();  // whoever this releases goes first
#pragma unroll 1
      for (u32 mask = op.a; mask; mask &= mask - 1)
        asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(
                         in_cta(op.d, __ffs(mask) - 1))
                     : "memory");
    }
    unlock(state().core_lock);
  }
  team.sync();
}

// Threads that would only wait carry out what is queued.
OUTLINED void help() {
  u32 lane = thread() % 32;
  if (__activemask() != ~0u) {
    if (take_next(false)) run_next({0, 1});
  } else if (__any_sync(~0u, lane == 0 && take_next(true))) {
    run_next({lane, 32});
  }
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

// One bit for every 8 columns.
__device__ inline u64 columns(u32 address, u32 count) {
  u32 first = address & 0xFFFF;
  if (!count || first + count > COLUMNS) return 0;  // that fault is reported elsewhere
  return (2ull << (first + count - 1) / 8) - (1ull << first / 8);
}

__device__ inline u32 n_of(const Mma& op) { return field(op.instruction, 17, 6) * 8; }

// A write may also land as soon as it is issued, so it must miss all that may still be read. One
// thread's copies and MMAs stay in order, except for MMAs into different accumulators.
OUTLINED void check_write(const Pending& write) {
  bool multiplies = write.what == Pending::MMA;
  u64 written = columns(write.operands.d, multiplies ? n_of(write.operands) : 4);
#pragma unroll 1
  for (u32 i = 0; i < write.ctas * WARPS; ++i) {
    u32 rank = first_of(write.ctas) + i / WARPS;
    if (fresh(state(rank).loading[i % WARPS]) & written)
      fail(write.site, "overwrites columns that warp {} of CTA {} may still be loading", i % WARPS,
           rank);
  }
#pragma unroll 1
  for (u32 i = fresh(state().finished); i != fresh(state().issued); ++i) {
    const Pending& earlier = queued(i);
    const Mma& op = earlier.operands;
    if (earlier.what != Pending::MMA || !op.block) continue;
    if (earlier.thread == write.thread && (!multiplies || op.d == write.operands.d)) continue;
    if (written & (columns(op.a_scales, 4) | columns(op.b_scales, (n_of(op) + 31) / 32))) {
      fail(write.site, "overwrites scales that an MMA of thread {} may still read", earlier.thread);
      return;
    }
  }
}

OUTLINED void issue(Pending::What what, u32 site, u32 ctas, const Mma& operands) {
  if (!has_group(site, ctas)) return;
  bool adversarial = fresh(arena().adversarial);
  Pending pending = {what, site, ctas, thread(), operands};
  lock(state().issue_lock);
  fresh(state().last_issue) = now();
  if (adversarial && what != Pending::COMMIT) check_write(pending);
  queued(fresh(state().issued)) = pending;
  __threadfence();
  fresh(state().last_issue) = now();
  atomicAdd(&state().issued, 1);
  while (in_flight() > (adversarial ? QUEUE - 1 : 0)) {
    __nanosleep(PAUSE_NS);
    if (take_next(false)) run_next({0, 1});
  }
  unlock(state().issue_lock);
}

ENTRY void emulate_mma(u32 site, u32 ctas, u32 kind, u32 block_size, u32 d, u64 a, u64 b,
                       u32 instruction, u32 a_scales, u32 b_scales, u32 disabled, u32 accumulate) {
  if (disabled) fail(site, "disabled output lanes are not emulated");
  if (disabled) return;
  issue(Pending::MMA, site, ctas,
        {a, b, d, instruction, a_scales, b_scales, accumulate, block_size, Kind(kind)});
}

ENTRY void emulate_cp(u32 site, u32 ctas, u32 address, u64 descriptor) {
  issue(Pending::COPY, site, ctas, {descriptor, 0, address});
}

ENTRY void emulate_commit(u32 site, u32 barrier, u32 multicast, u32 mask) {
  if (!multicast) mask = 1 << rank_of(barrier);
  if (in_cluster(site, mask)) issue(Pending::COMMIT, site, 1, {mask, 0, barrier});
}

// The loads themselves are inline, from the address that this returns. They count as in flight
// until the warp waits for them.
ENTRY const u32* emulate_ld(u32 site, u32 address, u32 count) {
  if (__shfl_sync(~0u, address, 0) != address)
    fail(site, "the threads of a warp give different addresses, such as {:#x}", address);
  if (thread() % 32 == 0) {
    volatile u64& loading = state().loading[thread() / 32 % WARPS];
    loading = loading | columns(address, count);
  }
  Cta mine = cta();
  const u32* first = mine.cells + first_cell(site, mine, thread(), address, count);
  __syncwarp();
  return first;
}

ENTRY void emulate_wait_ld() {
  __threadfence();
  if (fresh(arena().adversarial))
    for (u64 end = now() + QUIET_NS / 2; now() < end;) __nanosleep(PAUSE_NS);
  __syncwarp();
  if (thread() % 32 == 0) fresh(state().loading[thread() / 32 % WARPS]) = 0;
  __threadfence();
  __syncwarp();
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
