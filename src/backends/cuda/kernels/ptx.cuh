// The PTX instructions that the kernels use, each under a name.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/layout.h"

#define PACKDOT_DEVICE __device__ __forceinline__

namespace packdot::cuda {

inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

/// Adding this rounds a float, and leaves the integer's two's complement in the low bits.
inline constexpr float kRounder = 0x1.8p23F;

/// This thread's warp, in a form that the compiler knows to be the same in every lane.
PACKDOT_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }

// Programmatic dependent launch (PDL), from sm_90 on. Every kernel lets the next one start at once,
// and waits before it touches anything but weights. Some block must wait before it leaves: a
// kernel's end has to imply the end of all those before it.

PACKDOT_DEVICE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

PACKDOT_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Safe before the wait even on data still being written, since L2 is coherent.
PACKDOT_DEVICE void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

PACKDOT_DEVICE void add_to_global(float* global, float value) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(global), "f"(value));
}

PACKDOT_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Starts to copy 16 bytes to shared memory, or to write zeros there if not `valid`. It takes
/// no L2 cache hint: ptxas 13.0 may turn one into an illegal instruction.
PACKDOT_DEVICE void copy_async(void* shared, const void* global, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(valid ? 16 : 0)
               : "memory");
}

/// As copy_async, but it leaves shared memory alone unless `wanted`.
PACKDOT_DEVICE void copy_async_if(void* shared, const void* global, bool wanted) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0;\n"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(shared_address(shared)),
      "l"(global), "r"(int{wanted})
      : "memory");
}

PACKDOT_DEVICE void copy_word_async(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

PACKDOT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all of this thread's committed copies but the last `Pending` groups.
template <int Pending>
PACKDOT_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// The same for up to `Most` groups.
template <int Most>
PACKDOT_DEVICE void wait_for_copies(int pending) {
  if constexpr (Most > 1) {
    if (pending < Most) return wait_for_copies<Most - 1>(pending);
  }
  wait_for_copies<Most>();
}

/// A place in a ring, which producers and consumers each keep for themselves.
struct RingCursor {
  int stage = 0;
  int parity = 0;

  PACKDOT_DEVICE void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

/// Loads four 8 × 8 matrices of 16-bit values. Lane 8i + r gives row r of matrix i.
PACKDOT_DEVICE void load_matrices(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

PACKDOT_DEVICE void load_matrices_transposed(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row))
               : "memory");
}

/// Of an 8 × 8 matrix of 16-bit values, of which lane 4g + t has row g, columns 2t and the next.
PACKDOT_DEVICE uint32_t transpose_matrix(uint32_t pair) {
  uint32_t out;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out) : "r"(pair));
  return out;
}

/// c[16 × 8] += a[16 × 16] · b[16 × 8]. Lane 4g + t holds columns 2t and 2t + 1 of rows g and g
/// + 8.
PACKDOT_DEVICE void mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

PACKDOT_DEVICE void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/// The same with K = 32, on unsigned bytes of `a` and signed ones of `b`.
PACKDOT_DEVICE void mma_u8_s8(int32_t (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

PACKDOT_DEVICE void mma_s8(int32_t (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/// The same with K = 8, on the top 19 bits of floats.
PACKDOT_DEVICE void mma_tf32(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

PACKDOT_DEVICE uint32_t move_bit(uint32_t word, int from, int to) {
  return from >= to ? word >> (from - to) : word << (to - from);
}

/// (value & mask) ^ other in one instruction; given two constants the compiler would use two.
PACKDOT_DEVICE uint32_t mask_xor(uint32_t value, uint32_t mask, uint32_t other) {
  uint32_t out;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(out) : "r"(value), "r"(mask), "r"(other));
  return out;
}

/// A constant that the compiler cannot see through, and so does not load again for every use.
PACKDOT_DEVICE uint32_t in_register(uint32_t constant) {
  uint32_t out;
  asm("{ .reg .b32 below, above;\n"
      "mov.u32 below, %%lanemask_lt; mov.u32 above, %%lanemask_gt;\n"
      "lop3.b32 %0, below, above, %1, 0x6A; }"
      : "=r"(out)
      : "r"(constant));
  return out;
}

/// __byte_perm, but a selector's top bit asks for the sign of its byte in all eight bits.
PACKDOT_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t out;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(low), "r"(high), "r"(selectors));
  return out;
}

PACKDOT_DEVICE uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t out;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(out) : "r"(a), "r"(b), "r"(c));
  return out;
}

PACKDOT_DEVICE uint32_t pack_bf16x2(float low, float high) {
  uint32_t out;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(out) : "f"(high), "f"(low));
  return out;
}

PACKDOT_DEVICE uint32_t pack_f16x2(float low, float high) {
  uint32_t out;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(out) : "f"(high), "f"(low));
  return out;
}

/// The first in the lowest byte. From sm_89 on.
PACKDOT_DEVICE uint32_t pack_e4m3x4(float a, float b, float c, float d) {
  uint32_t out = 0;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(out)
      : "f"(a), "f"(b), "f"(c), "f"(d));
#endif
  return out;
}

/// As pack_f16x2, but what would round to infinity becomes ±65504, and NaN stays NaN. For decoded
/// pages, whose rounding error can carry a value just out of range.
PACKDOT_DEVICE uint32_t pack_finite_f16x2(float low, float high) {
  uint32_t out;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(out) : "f"(high), "f"(low));
  return out;
}

PACKDOT_DEVICE uint16_t half_of(uint32_t pair, int index) {
  uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  return index == 0 ? low : high;
}

/// One half of a pair in both places. It folds into the operand of a 16-bit instruction.
PACKDOT_DEVICE uint32_t broadcast_half(uint32_t pair, int index) {
  uint32_t out;
  asm("mov.b32 %0, {%1, %1};" : "=r"(out) : "h"(half_of(pair, index)));
  return out;
}

PACKDOT_DEVICE float widen_f16(uint32_t pair, int index = 0) {
  float out;
  asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"(half_of(pair, index)));
  return out;
}

PACKDOT_DEVICE float widen_bf16(uint32_t pair, int index = 0) {
  return __uint_as_float(index == 0 ? pair << 16 : pair & 0xFFFF0000);
}

PACKDOT_DEVICE float fast_reciprocal(float value) {
  float out;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(out) : "f"(value));
  return out;
}

/// These two pass NaN on, unlike fminf and fmaxf.
PACKDOT_DEVICE float at_most(float value, float limit) {
  float out;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(out) : "f"(value), "f"(limit));
  return out;
}

PACKDOT_DEVICE float at_least(float value, float limit) { return -at_most(-value, -limit); }

PACKDOT_DEVICE float fast_exp2(float value) {
  float out;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(out) : "f"(value));
  return out;
}

}  // namespace packdot::cuda
