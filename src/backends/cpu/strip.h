// A task of a product: a strip of y's columns for some tokens, from the tiles to the epilogue.
#pragma once

#include <algorithm>

#include "backends/cpu/linear.h"
#include "core/math.h"

PACKDOT_SIMD_BEGIN

/// A task computes this many columns of y, for at most kTaskTokens tokens.
inline constexpr int64_t kStripWidth = 32;
inline constexpr int64_t kTaskTokens = 256;
/// No kernel's batch is larger.
inline constexpr int64_t kLargestBatch = 8;
static_assert(kStripWidth % kTileRows == 0);

inline const LinearKernel& default_kernel(SchemeId scheme) {
  return scheme_of(scheme).has_integer_levels() ? integer_kernel(scheme) : float_kernel(scheme);
}

/// Bytes from one token's records to the next. An odd number of lines spreads the tokens over the
/// sets of the cache.
inline int64_t record_stride(const InputFormat& format, int64_t cols) {
  return round_up(ceil_div(cols, format.span) * format.span_bytes, kCacheLine) | kCacheLine;
}

/// How many tokens go through the kernel in batches, with any padding. The rest go one by one.
inline int64_t batched_tokens(const LinearKernel& kernel, int64_t tokens) {
  if (tokens == 1) return 0;
  const int64_t rest = tokens % kernel.batch;
  return tokens - rest + (rest >= kernel.worth_padding ? kernel.batch : 0);
}

/// The tokens of a task, and the number of its columns.
struct Extent {
  int64_t first_token;
  int64_t tokens;
  int64_t width;
};

/// A task's results on their way through the epilogue. Each step is a short loop of its own.
struct Strip : Extent {
  float* data;
  int64_t stride;

  /// Either vector may be absent.
  HWY_INLINE void scale_and_shift(const Tensor& scales, int64_t first_scale, const Tensor& shifts,
                                  int64_t first_shift) const {
    if (!scales && !shifts) return;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats scale = scales ? row_of(scales, 0).get(first_scale + i) : splat(1);
      const Floats shift = shifts ? row_of(shifts, 0).get(first_shift + i) : splat(0);
      for (int64_t t = 0; t < tokens; ++t)
        store(hn::MulAdd(load(at(t, i)), scale, shift), at(t, i));
    }
  }

  HWY_INLINE void apply_activation(Activation activation, const Strip& ups) const {
    const ActivationTerms terms(activation);
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t i = 0; i < width; i += kLanes)
        store(activate(terms, load(at(t, i)), load(ups.at(t, i))), at(t, i));
    }
  }

  HWY_INLINE void write(Tensor y, Tensor residual, int64_t column) const {
    // Rows of y lie too far apart for the hardware to fetch them ahead.
    constexpr int64_t kTokensAhead = 8;
    for (int64_t t = 0; t < tokens; ++t) {
      const Row later = row_of(y, first_token + std::min(t + kTokensAhead, tokens - 1));
      __builtin_prefetch(later.at(column), 1);
      __builtin_prefetch(later.at(column + width - 1), 1);
      const Row to = row_of(y, first_token + t).slice(column, width);
      if (residual) {
        const Row from = row_of(residual, first_token + t).slice(column, width);
        for (int64_t i = 0; i < width; i += kLanes) to.set(i, from.get(i) + load(at(t, i)));
      } else {
        for (int64_t i = 0; i < width; i += kLanes) to.set(i, load(at(t, i)));
      }
    }
  }

  HWY_INLINE float* at(int64_t token, int64_t index) const { return data + token * stride + index; }
};

struct StripProduct {
  const TiledWeights& weights;
  const LinearKernel& kernel;
  const std::byte* input;
  int64_t input_stride;
  int64_t sums_stride;

  void clear(const Extent& extent, float* memory) const {
    std::fill_n(memory, round_up(extent.tokens, kernel.batch) * sums_stride, 0.0F);
  }

  /// The strip that starts at a row of the weights, with its row scales and any bias applied. It
  /// adds whole tiles to `memory`.
  Strip multiply(const Extent& extent, int64_t row, float* memory, const Tensor& bias = {},
                 int64_t first_bias = 0) const {
    const int64_t batched = batched_tokens(kernel, extent.tokens);
    const int64_t first_tile = row / kTileRows;
    for (int64_t tile = first_tile; tile * kTileRows < row + extent.width; ++tile) {
      float* const sums = memory + (tile - first_tile) * kTileRows;
      if (batched > 0) kernel.multiply_batches(job(tile, extent.first_token, batched, sums));
      for (int64_t t = batched; t < extent.tokens; ++t) {
        kernel.multiply_one(job(tile, extent.first_token + t, 1, sums + t * sums_stride));
      }
    }
    const Strip sums = {extent, memory + row % kTileRows, sums_stride};
    sums.scale_and_shift(weights.row_scales(), row, bias, first_bias);
    return sums;
  }

  TileJob job(int64_t tile, int64_t token, int64_t tokens, float* sums) const {
    return {.weights = weights,
            .tile = tile,
            .input = input + token * input_stride,
            .input_stride = input_stride,
            .tokens = tokens,
            .sums = sums,
            .sums_stride = sums_stride};
  }
};

PACKDOT_SIMD_END
