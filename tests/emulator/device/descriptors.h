// The descriptors and number formats of tcgen05, as the PTX ISA defines them.
#pragma once

#include "base.h"

constexpr u32 CHUNK = 16;  // bytes that stay together under every swizzle
constexpr u32 INF_BITS = 0x7F800000, NAN_BITS = 0x7FC00000;

// A shared-memory descriptor.
struct Matrix {
  u32 start, leading, stride;
  u32 span;  // bytes in one row of the swizzle pattern; CHUNK means no swizzle

  PORTABLE bool decode(u32 site, u64 word) {
    constexpr u64 FIELDS = 0xE0003FFF3FFF3FFF, VERSION = 1ull << 46;
    if ((word & ~FIELDS) != VERSION)
      return fail(site, "matrix descriptor {:#018x}: bits {:#x} are reserved or not emulated", word,
                  (word & ~FIELDS) ^ VERSION);
    u32 swizzle = field(word, 61, 3);
    if (swizzle % 2)
      return fail(site, "matrix descriptor {:#018x}: swizzle {} is not emulated", word, swizzle);
    start = field(word, 0, 14) * CHUNK;
    leading = field(word, 16, 14) * CHUNK;
    stride = field(word, 32, 14) * CHUNK;
    span = swizzle ? 256 >> swizzle / 2 : CHUNK;
    return true;
  }

  // The address of one chunk of a line. A line is a row of M or N if K-major, and else one k.
  PORTABLE u32 address(bool k_major, u32 line, u32 chunk) const {
    u32 at = start + line % 8 * span;
    if (span == CHUNK)
      return at + line / 8 * (k_major ? stride : leading) + chunk * (k_major ? leading : stride);
    u32 byte = chunk * CHUNK;
    at += line / 8 * stride + (k_major ? byte : byte / span * leading + (byte & (span - 1)));
    return at ^ (at >> 3 & (span - CHUNK));
  }
};

// A float of at most 16 bits. Magnitudes past `largest` are NaN, but for the one at `infinity`.
struct Format {
  u32 bits, mantissa, bias, largest, infinity;

  PORTABLE float value(u32 code) const {
    u32 magnitude = field(code, 0, bits - 1), sign = field(code, bits - 1, 1) << 31;
    if (magnitude > largest) return as_float(magnitude == infinity ? sign | INF_BITS : NAN_BITS);
    return as_float(sign | magnitude << (23 - mantissa)) * as_float((254 - bias) << 23);
  }
};

PORTABLE Format f16() { return {16, 10, 15, 0x7BFF, 0x7C00}; }
PORTABLE Format bf16() { return {16, 7, 127, 0x7F7F, 0x7F80}; }
PORTABLE Format e4m3() { return {8, 3, 7, 0x7E, 0}; }
PORTABLE Format e5m2() { return {8, 2, 15, 0x7B, 0x7C}; }
PORTABLE Format e2m1() { return {4, 1, 1, 7, 0}; }

PORTABLE float ue8m0(u32 code) {
  return as_float(code == 255 ? NAN_BITS : code ? code << 23 : 1 << 22);
}

enum Kind : u32 { F16, F8F6F4, MXF8F6F4, MXF4, MXF4NVF4 };

struct Operand {
  Format format;
  bool k_major;
  float sign;
  u32 first_scale;  // the byte of a tensor-memory cell at which this operand's scales start
};

// An instruction descriptor, with the qualifiers that say how to read it.
struct Instruction {
  u32 m, n, k;
  u32 block;  // values per scale, or 0
  bool exponent_scales;
  Operand a, b;

  PORTABLE bool decode(u32 site, u32 word, Kind kind, u32 block_size, u32 ctas) {
    bool fp4 = kind >= MXF4;
    block = block_size;
    // Every other bit is reserved, or asks for sparsity, K = 96, or D in a type other than fp32.
    u32 fields = fp4 ? 0x58FE6FA0 : block ? 0x78FFFFB0 : 0x1F7FFF80, fixed = block ? 0 : 1 << 4;
    if ((word & ~fields) != fixed)
      return fail(site, "instruction descriptor {:#010x}: bits {:#x} are reserved or not emulated",
                  word, (word & ~fields) ^ fixed);
    if (!operand(site, word, kind, 0, a) || !operand(site, word, kind, 1, b)) return false;
    m = field(word, 24, 5) * 16;
    n = field(word, 17, 6) * 8;
    k = 256 / a.format.bits;
    u32 n_step = ctas * (b.format.bits == 8 && !b.k_major ? 16 : 8);
    if (m != 128 * ctas || n == 0 || n > 256 || n % n_step)
      return fail(site, "M = {}, N = {} on {} CTAs is invalid or not emulated", m, n, ctas);
    if (kind == F16 && a.format.bias != b.format.bias)
      return fail(site, "instruction descriptor {:#010x} mixes fp16 and bf16", word);
    exponent_scales = field(word, 23, 1);
    if (block == 32 && !exponent_scales)
      return fail(site, "instruction descriptor {:#010x}: blocks of 32 need ue8m0 scales", word);
    if (block && (a.first_scale | b.first_scale) % (k / block))
      return fail(site, "scale ids {} and {} are not multiples of {}", a.first_scale, b.first_scale,
                  k / block);
    return true;
  }

 private:
  PORTABLE static bool operand(u32 site, u32 word, Kind kind, u32 is_b, Operand& out) {
    u32 type = field(word, 7 + 3 * is_b, 3);
    if (kind >= MXF4 ? type != 1 : type > 1)
      return fail(site, "instruction descriptor {:#010x}: type {} is not emulated", word, type);
    out.format = kind >= MXF4 ? e2m1() : kind == F16 ? (type ? bf16() : f16())
                                                     : (type ? e5m2() : e4m3());
    out.sign = field(word, 13 + is_b, 1) ? -1.0f : 1.0f;
    out.k_major = !field(word, 15 + is_b, 1);
    out.first_scale = field(word, is_b ? 4 : 29, 2);
    return true;
  }
};
