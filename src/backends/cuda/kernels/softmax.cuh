// The pieces of an online softmax, which takes a few keys at a time. Scores are in units of log 2.
#pragma once

#include <cfloat>

#include "backends/cuda/kernels/elements.cuh"

namespace packdot::cuda {

/// Brings a query to the top of f16's range, and its products back to scores.
struct QueryScale {
  float factor;
  float to_log2;  ///< positive, so the largest product is the largest score

  PACKDOT_DEVICE QueryScale(float largest, float scale) {
    const float divisor = f16_range_divisor(largest);
    factor = copysignf(fast_reciprocal(divisor), scale);
    to_log2 = fmaxf(divisor * fabsf(scale) * kLog2E, FLT_MIN);
  }
};

/// Counts a sink among the scores of a finished state. Returns the factor for its sums.
PACKDOT_DEVICE float add_sink(float sink, float& largest, float& total) {
  if (sink == -INFINITY) return 1.0F;
  const float score = sink * kLog2E, top = fmaxf(largest, score);
  const float shrink = fast_exp2(largest - top);
  total = fmaf(total, shrink, fast_exp2(score - top));
  largest = top;
  return shrink;
}

/// One query's running state, spread over four neighbouring lanes.
struct OnlineSoftmax {
  float largest = -INFINITY;
  float total = 0.0F;  ///< of this lane's weights

  /// Turns this lane's `Count` products, `at(i)`, into weights; -inf stands for an unseen key.
  /// Returns the factor for the sums made with earlier weights.
  template <int Count, class At>
  PACKDOT_DEVICE float weigh(float to_log2, At at) {
    float top = at(0);
#pragma unroll
    for (int i = 1; i < Count; ++i) top = fmaxf(top, at(i));
    // Rounding up keeps every weight at or below 1, however large the scores.
    top = fmaxf(largest, __fmul_ru(reduce_lanes<4>(top, Max()), to_log2));
    const float base = top == -INFINITY ? 0.0F : top;
    const float shrink = fast_exp2(largest - base);
    largest = top;
    total *= shrink;
#pragma unroll
    for (int i = 0; i < Count; ++i) total += at(i) = fast_exp2(fmaf(at(i), to_log2, -base));
    return shrink;
  }
};

/// The same for many keys at a time. `largest` may lag behind the scores, so that weights can
/// exceed 1, and then the lanes seldom have to agree on a new one or to shrink their sums. It is a
/// whole number, so the weights round alike wherever it lags and however the keys are split.
struct LaggingSoftmax {
  static constexpr float kMostLag = 8;

  float largest = -INFINITY;
  float total = 0.0F;

  /// False only if none of this lane's products is too far ahead. Positive floats compare as their
  /// bits do, and Hopper takes the largest of three integers at once.
  template <int Count, class At>
  PACKDOT_DEVICE bool may_lag(float to_log2, At at) const {
    int top = 0;
#pragma unroll
    for (int i = 0; i < Count; i += 2)
      top = __vimax3_s32(top, __float_as_int(at(i)), __float_as_int(at(i + 1)));
    return !(fmaf(__int_as_float(top), to_log2, -largest) <= kMostLag);
  }

  /// Takes a whole warp. Returns the factor for the sums made with earlier weights.
  template <int Count, class At>
  PACKDOT_DEVICE float catch_up(float to_log2, At at) {
    float top = at(0);
#pragma unroll
    for (int i = 1; i < Count; ++i) top = fmaxf(top, at(i));
    top = reduce_lanes<4>(top, Max());
    const float now =
        fmaf(top, to_log2, -largest) > kMostLag ? ceilf(__fmul_ru(top, to_log2)) : largest;
    const float shrink = now == largest ? 1.0F : fast_exp2(largest - now);
    largest = now;
    total *= shrink;
    return shrink;
  }

  template <int Count, class At>
  PACKDOT_DEVICE void weigh(float to_log2, At at) {
    const float base = largest == -INFINITY ? 0.0F : largest;
#pragma unroll
    for (int i = 0; i < Count; ++i) total += at(i) = fast_exp2(fmaf(at(i), to_log2, -base));
  }
};

/// Four elements of one query's weighted sum over some keys. In memory, a state is the whole sum,
/// then `largest` and `total`.
struct SoftmaxState {
  Quad sums = {};
  float largest = -INFINITY;
  float total = 0.0F;

  /// Merges the first `count` of up to `Most` states, which are `pitch` floats apart.
  template <int Most, int HeadSize>
  static PACKDOT_DEVICE SoftmaxState merge(const float* states, int pitch, int count, int col) {
    SoftmaxState merged;
#pragma unroll
    for (int i = 0; i < Most; ++i) {
      if (i < count) merged.largest = fmaxf(merged.largest, states[i * pitch + HeadSize]);
    }
    const float base = merged.largest == -INFINITY ? 0.0F : merged.largest;
#pragma unroll
    for (int i = 0; i < Most; ++i) {
      if (i >= count) continue;
      const float* from = states + i * pitch;
      const float weight = fast_exp2(from[HeadSize] - base);
      const Quad sums = load_aligned<4>(from + col, DType::F32);
#pragma unroll
      for (int j = 0; j < 4; ++j) merged.sums.v[j] = fmaf(weight, sums.v[j], merged.sums.v[j]);
      merged.total = fmaf(weight, from[HeadSize + 1], merged.total);
    }
    return merged;
  }

  PACKDOT_DEVICE Quad result(float scale = 1.0F) const {
    Quad y = sums;
    for (float& v : y.v) v = total == 0.0F ? 0.0F : v * fast_reciprocal(total) * scale;
    return y;
  }
};

}  // namespace packdot::cuda
