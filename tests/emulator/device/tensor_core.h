// Tensor memory and the instructions that fill it. Each has finished when it returns.
#pragma once

#include "descriptors.h"

constexpr u32 LANES = 128, COLUMNS = 512;
constexpr u32 UNIT = 32;             // columns are allocated in multiples of this
constexpr u32 POISON = 0xFFFFFFFF;   // NaN as fp32, and as four scales of either type
constexpr u32 SHARED_START = 1024;   // the system reserves what lies below

// One CTA's memories.
struct Cta {
  const u8* shared;  // where shared-memory address 0 is
  u32 shared_end;
  u32* cells;     // tensor memory, as [LANES][COLUMNS]
  u32 allocated;  // one bit for each UNIT
};

// The operands of one MMA as fp32, with a line for each k or block of k.
struct alignas(16) Decoded {
  float values[64][256], scales[4][256];
};
struct Scratch {
  Decoded a, b;
};

// The threads that share one MMA: a whole warp, or one thread alone.
struct Team {
  u32 member, size;
  PORTABLE void sync() const;
};

PORTABLE u32 units(u32 column, u32 count) {
  return (2u << (column + count - 1) / UNIT) - (1u << column / UNIT);
}

PORTABLE bool owns(u32 site, const Cta& cta, u32 address, u32 count) {
  u32 column = address & 0xFFFF;
  if (column + count <= COLUMNS && !(units(column, count) & ~cta.allocated)) return true;
  return fail(site, "columns {} to {} are outside the allocation (32-column units {:#06x})", column,
              column + count - 1, cta.allocated);
}

// For the instructions that span all 128 lanes.
PORTABLE bool owns_all_lanes(u32 site, const Cta& cta, u32 address, u32 count) {
  if (address >> 16) return fail(site, "tensor-memory address {:#x} is not in lane 0", address);
  return owns(site, cta, address, count);
}

PORTABLE bool read_chunk(u32 site, const Cta& cta, u32 address, u64 descriptor, Four<u32>& chunk) {
  if (address < SHARED_START || address + CHUNK > cta.shared_end)
    return fail(site, "matrix descriptor {:#018x} reaches {:#x}; shared memory ends at {:#x}",
                descriptor, address, cta.shared_end);
  chunk = *reinterpret_cast<const Four<u32>*>(cta.shared + address);
  return true;
}

// Decodes `rows` rows of M or N into `out`, from row `first` on.
OUTLINED void read_operand(u32 site, Team team, Cta cta, u64 descriptor, Operand operand, u32 rows,
                           u32 first, Decoded& out) {
  Matrix matrix;
  if (!matrix.decode(site, descriptor)) return;
  u32 bits = operand.format.bits, per_word = 32 / bits, per_chunk = 4 * per_word;
  u32 lines = operand.k_major ? rows : 2 * per_chunk;
  u32 chunks = operand.k_major ? 2 : rows / per_chunk;
  u32 step = operand.k_major ? 256 : 1, line_step = operand.k_major ? 1 : 256;
#pragma unroll 1
  for (u32 i = team.member; i < lines * chunks; i += team.size) {
    u32 line = i / chunks, place = i % chunks;
    Four<u32> chunk;
    if (!read_chunk(site, cta, matrix.address(operand.k_major, line, place), descriptor, chunk))
      return;
    float* to = &out.values[0][0] + first + line * line_step + place * per_chunk * step;
#pragma unroll 1
    for (u32 item = 0; item < per_word; ++item)
#pragma unroll
      for (u32 word = 0; word < 4; ++word)
        to[(word * per_word + item) * step] =
            operand.sign * operand.format.value(chunk.at[word] >> item * bits);
  }
}

// The scales of row r are in lane r % 32 of column r / 32, one byte for each block.
OUTLINED void read_scales(u32 site, Team team, Cta cta, u32 address, u32 first_byte, u32 blocks,
                          bool exponents, u32 rows, Decoded& out) {
  address &= ~(3u << 30);  // where CUTLASS carries the scale id, which the hardware ignores
  if (!owns_all_lanes(site, cta, address, (rows + 31) / 32)) return;
#pragma unroll 1
  for (u32 row = team.member; row < rows; row += team.size) {
    u32 cell = cta.cells[row % 32 * COLUMNS + address + row / 32];
#pragma unroll 1
    for (u32 i = 0; i < blocks; ++i) {
      u32 code = field(cell, 8 * (first_byte + i), 8);
      out.scales[i][row] = exponents ? ue8m0(code) : e4m3().value(code & 0x7F);
    }
  }
}

struct Eight {
  Four<float> half[2];
  PORTABLE float& operator[](u32 i) { return half[i / 4].at[i % 4]; }
};

PORTABLE Eight eight(const float* at) { return *reinterpret_cast<const Eight*>(at); }

// Adds one block of k to D, or overwrites D with it, in register tiles of 8 by 8.
OUTLINED void multiply(Team team, const Scratch& in, u32 n, u32 block, u32 depth, bool scaled,
                       bool add, float* d) {
#pragma unroll 1
  for (u32 tile = team.member; tile < LANES / 8 * (n / 8); tile += team.size) {
    u32 row = tile / (n / 8) * 8, column = tile % (n / 8) * 8;
    Eight sums[8] = {};
#pragma unroll 2
    for (u32 k = block * depth; k < (block + 1) * depth; ++k) {
      Eight a = eight(&in.a.values[k][row]), b = eight(&in.b.values[k][column]);
#pragma unroll
      for (u32 i = 0; i < 64; ++i) sums[i / 8][i % 8] += a[i / 8] * b[i % 8];
    }
    if (scaled) {
      Eight a = eight(&in.a.scales[block][row]), b = eight(&in.b.scales[block][column]);
#pragma unroll
      for (u32 i = 0; i < 64; ++i) sums[i / 8][i % 8] *= a[i / 8] * b[i % 8];
    }
    float* corner = d + row * COLUMNS + column;
    if (add) {
#pragma unroll
      for (u32 i = 0; i < 8; ++i) {
        Eight before = eight(corner + i * COLUMNS);
#pragma unroll
        for (u32 j = 0; j < 8; ++j) sums[i][j] += before[j];
      }
    }
#pragma unroll
    for (u32 i = 0; i < 8; ++i) *reinterpret_cast<Eight*>(corner + i * COLUMNS) = sums[i];
  }
}

// The operands and qualifiers of tcgen05.mma.
struct Mma {
  u64 a, b;
  u32 d, instruction, a_scales, b_scales, accumulate, block;
  Kind kind;
};

// In a pair, each CTA holds 128 rows of A and D, half of B's rows, and all of B's scales.
PORTABLE void mma(u32 site, Team team, const Cta* ctas, u32 count, const Mma& op,
                  Scratch& scratch) {
  Instruction form;
  if (!form.decode(site, op.instruction, op.kind, op.block, count)) return;
  if (op.d % 4) {
    fail(site, "an accumulator at column {} is not emulated", op.d & 0xFFFF);
    return;
  }
  u32 share = form.n / count, blocks = op.block ? form.k / op.block : 1;
#pragma unroll 1
  for (u32 i = 0; i < count; ++i)
    read_operand(site, team, ctas[i], op.b, form.b, share, i * share, scratch.b);
#pragma unroll 1
  for (u32 i = 0; i < count; ++i) {
    const Cta& cta = ctas[i];
    read_operand(site, team, cta, op.a, form.a, LANES, 0, scratch.a);
    if (op.block) {
      read_scales(site, team, cta, op.a_scales, form.a.first_scale, blocks, form.exponent_scales,
                  LANES, scratch.a);
      read_scales(site, team, cta, op.b_scales, form.b.first_scale, blocks, form.exponent_scales,
                  form.n, scratch.b);
    }
    team.sync();  // the scratch is written
    if (owns_all_lanes(site, cta, op.d, form.n))
#pragma unroll 1
      for (u32 block = 0; block < blocks; ++block)
        multiply(team, scratch, form.n, block, form.k / blocks, op.block, op.accumulate || block,
                 reinterpret_cast<float*>(cta.cells + op.d));
    team.sync();  // and read
  }
}

// tcgen05.cp.32x128b.warpx4: 32 rows of one chunk each, into every warp's 32 lanes.
PORTABLE bool copy(u32 site, const Cta& cta, u32 address, u64 descriptor) {
  Matrix matrix;
  if (!matrix.decode(site, descriptor) || !owns_all_lanes(site, cta, address, 4)) return false;
#pragma unroll 1
  for (u32 row = 0; row < 32; ++row) {
    Four<u32> chunk;
    if (!read_chunk(site, cta, matrix.address(true, row, 0), descriptor, chunk)) return false;
#pragma unroll
    for (u32 i = 0; i < 16; ++i)
      cta.cells[(row + i / 4 * 32) * COLUMNS + address + i % 4] = chunk.at[i % 4];
  }
  return true;
}

// The first of the consecutive cells that tcgen05.ld.32x32b gives a thread. After a fault it is
// cell 0, from which the load can safely go on.
PORTABLE u32 first_cell(u32 site, const Cta& cta, u32 thread, u32 address, u32 columns) {
  u32 lane = address >> 16, warp = thread / 32;
  if (lane != warp % 4 * 32)
    return fail(site, "warp {} cannot reach lanes {} to {}", warp, lane, lane + 31);
  if (!owns(site, cta, address, columns)) return 0;
  return (lane + thread % 32) * COLUMNS + (address & 0xFFFF);
}

// The bytes in one box of a tiled tensor map, or 0 for a type that Hopper's TMA lacks. The map's
// layout is not documented, so the tests compare this with maps that the DSL encodes.
PORTABLE u32 box_bytes(const u32* map) {
  constexpr u64 SIZES = 0x284'4288'4421;  // a digit for each element type, lowest first
  u32 bytes = field(SIZES, 4 * field(map[2], 7, 4), 4) * (field(map[13], 24, 8) + 1);
  for (u32 i = 0; i < field(map[2], 4, 3); ++i) bytes *= field(map[14], 8 * i, 8) + 1;
  return bytes;
}
