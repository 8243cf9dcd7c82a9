// Loads and stores of a float type chosen at run time, and reductions over threads.
#pragma once

#include "backends/cuda/kernels/kernel.h"
#include "backends/cuda/kernels/ptx.cuh"
#include "backends/cuda/layout.h"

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

/// Two values in a 16-bit type. F16 saturates, and NaN stays NaN.
PACKDOT_DEVICE uint32_t narrow(DType type, float low, float high) {
  const auto saturate = [](float v) { return fabsf(v) > 65504.0F ? copysignf(65504.0F, v) : v; };
  return type == DType::F16 ? pack_f16x2(saturate(low), saturate(high)) : pack_bf16x2(low, high);
}

PACKDOT_DEVICE void store_element(const Rows& to, int64_t row, int64_t col, float value) {
  if (to.type == DType::F32) {
    reinterpret_cast<float*>(to.row(row))[col] = value;
  } else {
    reinterpret_cast<uint16_t*>(to.row(row))[col] = narrow(to.type, value, 0.0F);
  }
}

/// Four neighbouring elements, moved by one instruction where their address allows it.
struct Quad {
  float v[4];
};

PACKDOT_DEVICE bool whole_quad(const std::byte* at, DType type, int64_t count) {
  return count >= 4 && (reinterpret_cast<uintptr_t>(at) & (4 * size_of(type) - 1)) == 0;
}

/// Elements from `count` on read as zero.
PACKDOT_DEVICE Quad load_quad(const Rows& from, int64_t row, int64_t col, int64_t count) {
  const std::byte* at = from.row(row) + col * size_of(from.type);
  if (!whole_quad(at, from.type, count)) {
    Quad quad;
#pragma unroll
    for (int i = 0; i < 4; ++i) quad.v[i] = i < count ? load_element(at, from.type, i) : 0.0F;
    return quad;
  }
  if (from.type == DType::F32) {
    const float4 v = *reinterpret_cast<const float4*>(at);
    return {{v.x, v.y, v.z, v.w}};
  }
  const uint2 v = *reinterpret_cast<const uint2*>(at);
  if (from.type == DType::F16) {
    return {{widen_f16(v.x, 0), widen_f16(v.x, 1), widen_f16(v.y, 0), widen_f16(v.y, 1)}};
  }
  return {{widen_bf16(v.x, 0), widen_bf16(v.x, 1), widen_bf16(v.y, 0), widen_bf16(v.y, 1)}};
}

/// Stores the first `count` elements.
PACKDOT_DEVICE void store_quad(const Rows& to, int64_t row, int64_t col, int64_t count,
                               const Quad& quad) {
  std::byte* at = to.row(row) + col * size_of(to.type);
  const auto& v = quad.v;
  if (!whole_quad(at, to.type, count)) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) store_element(to, row, col + i, v[i]);
    }
  } else if (to.type == DType::F32) {
    *reinterpret_cast<float4*>(at) = {v[0], v[1], v[2], v[3]};
  } else {
    *reinterpret_cast<uint2*>(at) = {narrow(to.type, v[0], v[1]), narrow(to.type, v[2], v[3])};
  }
}

PACKDOT_DEVICE float silu(float v) { return __fdividef(v, 1.0F + __expf(-v)); }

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

/// Every lane gets the result for its run of `Lanes`.
template <int Lanes = kWarp, class T, class Combine>
PACKDOT_DEVICE T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

/// Every thread gets the result; zero must be neutral. Once a kernel for each `Combine`.
template <class T, class Combine>
PACKDOT_DEVICE T reduce_block(T value, Combine combine) {
  __shared__ T of_warp[kWarp];
  const unsigned lane = threadIdx.x % kWarp;
  value = reduce_lanes(value, combine);
  if (lane == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return reduce_lanes(lane < blockDim.x / kWarp ? of_warp[lane] : T{}, combine);
}

}  // namespace packdot::cuda
