// The f32 multiply loop of dense weights and of attention.
#pragma once

#include "backends/cpu/simd.h"

PACKDOT_SIMD_BEGIN

/// The rows of c whose sums, for one tile of weights, fill the registers.
inline constexpr int kProductRows = kRegisters == 32 ? 8 : 6;
/// Columns of a tile that stay in the first-level cache while all rows pass.
inline constexpr int64_t kCachedCols = 4096 / kTileRows;

/// The operands of c[i, j] += Σ a[i, k] · b[k, j] over k below `depth`. Strides are in elements.
struct Product {
  const float* a;
  int64_t a_stride;
  int64_t a_step = 1;  ///< from one k to the next
  const void* b;
  int64_t b_stride;
  int64_t b_step = kLanes;  ///< from one vector of a row to the next
  float* c;
  int64_t c_stride;
  int64_t depth;
};

/// Computes kRows by kVectors · kLanes elements of c in registers. kStream says that b is
/// not yet in the cache.
template <int kRows, int kVectors, DType kType = DType::F32, bool kStream = false>
HWY_INLINE void multiply_add(const Product& product) {
  Floats sums[kRows][kVectors];
  PACKDOT_UNROLL
  for (int i = 0; i < kRows; ++i) {
    PACKDOT_UNROLL
    for (int j = 0; j < kVectors; ++j)
      sums[i][j] = load(product.c + i * product.c_stride + j * kLanes);
  }
  for (int64_t k = 0; k < product.depth; ++k) {
    const auto* from =
        static_cast<const std::byte*>(product.b) + k * product.b_stride * size_of(kType);
    Floats b[kVectors];
    PACKDOT_UNROLL
    for (int j = 0; j < kVectors; ++j, from += product.b_step * size_of(kType)) {
      if constexpr (kStream) prefetch_ahead(from, 1);
      b[j] = load(from, kType);
    }
    PACKDOT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Floats a = splat(product.a[i * product.a_stride + k * product.a_step]);
      PACKDOT_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::MulAdd(a, b[j], sums[i][j]);
    }
  }
  float* const c = product.c;
  const int64_t c_stride = product.c_stride;
  PACKDOT_UNROLL
  for (int i = 0; i < kRows; ++i) {
    PACKDOT_UNROLL
    for (int j = 0; j < kVectors; ++j) store(sums[i][j], c + i * c_stride + j * kLanes);
  }
}

/// `b` is read up to a whole number of vectors, and must be finite that far.
HWY_INLINE float inner_product(Row a, const float* b) {
  Floats sum = splat(0);
  for (int64_t i = 0; i < a.size; i += kLanes) sum = hn::MulAdd(a.get(i), load(b + i), sum);
  return sum_of(sum);
}

PACKDOT_SIMD_END
