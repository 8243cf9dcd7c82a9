// Loads and stores of a float type chosen at run time, and reductions over threads.
#pragma once

#include "backends/cuda/kernels/kernel.h"
#include "backends/cuda/kernels/ptx.cuh"
#include "backends/cuda/layout.h"
#include "core/floats.h"
#include "ops/activation.h"

namespace packdot::cuda {

PACKDOT_DEVICE float load_element(const std::byte* row, DType type, int64_t col) {
  if (type == DType::F32) return reinterpret_cast<const float*>(row)[col];
  const uint32_t bits = reinterpret_cast<const uint16_t*>(row)[col];
  return type == DType::F16 ? widen_f16(bits) : widen_bf16(bits);
}

PACKDOT_DEVICE float load_element(const Rows& from, int64_t row, int64_t col) {
  return load_element(from.row(row), from.type, col);
}

/// Calls `body` with the type as a constant, so that a run of loads has no branch between them and
/// they are all in flight together.
template <class Body>
PACKDOT_DEVICE void with_constant_type(DType type, Body body) {
  if (type == DType::F32) {
    body(DType::F32);
  } else if (type == DType::F16) {
    body(DType::F16);
  } else {
    body(DType::BF16);
  }
}

/// Two values in a 16-bit type.
PACKDOT_DEVICE uint32_t narrow(DType type, float low, float high) {
  return type == DType::F16 ? pack_f16x2(low, high) : pack_bf16x2(low, high);
}

/// mma_f16 or mma_bf16.
template <DType Type>
PACKDOT_DEVICE void mma_of(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Type == DType::F16 ? mma_f16(c, a, b0, b1) : mma_bf16(c, a, b0, b1);
}

PACKDOT_DEVICE void store_element(const Rows& to, int64_t row, int64_t col, float value) {
  if (to.type == DType::F32) {
    reinterpret_cast<float*>(to.row(row))[col] = value;
  } else {
    reinterpret_cast<uint16_t*>(to.row(row))[col] = narrow(to.type, value, 0.0F);
  }
}

/// Neighbouring elements, which move in vectors where their address allows it.
template <int N>
struct Floats {
  float v[N];

  static PACKDOT_DEVICE Floats all(float value) {
    Floats floats;
#pragma unroll
    for (float& each : floats.v) each = value;
    return floats;
  }
};

using Quad = Floats<4>;

/// As the KV cache takes them.
template <int N>
PACKDOT_DEVICE Floats<N> cacheable(Floats<N> floats) {
#pragma unroll
  for (float& each : floats.v) each = nan_beyond_f16(each);
  return floats;
}

template <int N>
struct alignas(N < 4 ? 4 * N : 16) Words {
  uint32_t v[N];
};

template <int N>
PACKDOT_DEVICE bool is_aligned(const std::byte* at, DType type) {
  return (reinterpret_cast<uintptr_t>(at) & (min(N * static_cast<int>(size_of(type)), 16) - 1)) ==
         0;
}

template <int N>
PACKDOT_DEVICE Floats<N> load_aligned(const void* at, DType type) {
  Floats<N> out;
  if (type == DType::F32) {
    const Words<N> words = *static_cast<const Words<N>*>(at);
#pragma unroll
    for (int i = 0; i < N; ++i) out.v[i] = __uint_as_float(words.v[i]);
  } else {
    const Words<N / 2> words = *static_cast<const Words<N / 2>*>(at);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32_t pair = words.v[i / 2];
      out.v[i] = type == DType::F16 ? widen_f16(pair, i % 2) : widen_bf16(pair, i % 2);
    }
  }
  return out;
}

template <int N>
PACKDOT_DEVICE void store_aligned(void* at, DType type, const Floats<N>& floats) {
  if (type == DType::F32) {
    Words<N> words;
#pragma unroll
    for (int i = 0; i < N; ++i) words.v[i] = __float_as_uint(floats.v[i]);
    *static_cast<Words<N>*>(at) = words;
  } else {
    Words<N / 2> words;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) words.v[i] = narrow(type, floats.v[2 * i], floats.v[2 * i + 1]);
    *static_cast<Words<N / 2>*>(at) = words;
  }
}

/// From any address. Elements from `count` on read as zero.
template <int N = 4>
PACKDOT_DEVICE Floats<N> load_floats(const Rows& from, int64_t row, int64_t col, int64_t count) {
  const std::byte* at = from.row(row) + col * size_of(from.type);
  if (count >= N && is_aligned<N>(at, from.type)) return load_aligned<N>(at, from.type);
  Floats<N> out;
#pragma unroll
  for (int i = 0; i < N; ++i) out.v[i] = i < count ? load_element(at, from.type, i) : 0.0F;
  return out;
}

/// Stores the first `count` elements, at any address.
template <int N>
PACKDOT_DEVICE void store_floats(const Rows& to, int64_t row, int64_t col, int64_t count,
                                 const Floats<N>& floats) {
  std::byte* at = to.row(row) + col * size_of(to.type);
  if (count >= N && is_aligned<N>(at, to.type)) return store_aligned(at, to.type, floats);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < count) store_element(to, row, col + i, floats.v[i]);
  }
}

PACKDOT_DEVICE void operator+=(float2& sum, const float2& more) {
  sum.x += more.x, sum.y += more.y;
}

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

PACKDOT_DEVICE float sigmoid(float v) { return fast_reciprocal(1.0F + fast_exp2(-kLog2E * v)); }
PACKDOT_DEVICE float silu(float v) { return v * sigmoid(v); }

PACKDOT_DEVICE float activate(Activation activation, float gate, float up) {
  if (activation == Activation::Silu) return silu(gate) * up;
  const ActivationTerms terms(activation);
  const float g = at_most(gate, terms.limit);
  return g * sigmoid(g * fmaf(terms.cubic * g, g, terms.linear)) *
         (at_least(at_most(up, terms.limit), -terms.limit) + terms.shift);
}

/// The power of two that, as a divisor, brings `largest` to [2^14, 2^15): the top of f16's range.
PACKDOT_DEVICE float f16_range_divisor(float largest) {
  const int exponent = static_cast<int>(__float_as_uint(largest) >> 23);
  return __uint_as_float(max(exponent - 14, 1) << 23);
}

struct Sum {
  PACKDOT_DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Max {
  PACKDOT_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Like Max, but NaN wins, so that quantising does not hide it.
struct MaxOrNan {
  PACKDOT_DEVICE float operator()(float a, float b) const {
    float out;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(out) : "f"(a), "f"(b));
    return out;
  }
};

/// Every lane gets the result for its run of `Lanes`.
template <int Lanes = kWarp, class T, class Combine>
PACKDOT_DEVICE T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

/// Every thread gets the result. Two calls with the same `Combine` need a barrier between them.
template <class T, class Combine>
PACKDOT_DEVICE T reduce_block(T value, Combine combine, T neutral = {}) {
  __shared__ T of_warp[kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  value = reduce_lanes(value, combine);
  if (lane == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return reduce_lanes(lane < blockDim.x / kWarp ? of_warp[lane] : neutral, combine);
}

}  // namespace packdot::cuda
