// A warp's products of a stored matrix in shared memory with eight queries. The matrix is the large
// operand of the tensor cores, so none of their rows is wasted.
//
// An *operand* is the other one, in shared memory as the lanes hold it: a uint2 for each lane and
// step of 16 terms. Lane 4g + t holds query g.
#pragma once

#include "backends/cuda/kernels/page_codes.cuh"
#include "backends/cuda/kernels/token_attention.h"

namespace packdot::cuda {

using StepTerms = uint2[kWarp];

/// The place, in halves, of one of a query's terms in an operand for `sum_across_rows`.
PACKDOT_DEVICE int place_across(int query, int row) {
  return row / 16 * 4 * kWarp + (4 * query + row / 2 % 4) * 4 + row / 8 % 2 * 2 + row % 2;
}

/// `sum_along_rows` takes the columns in *spans*, since a strip must lie in one group of 32 or
/// more.
constexpr int span_of(int cols) { return std::min(cols, 128); }

/// The same for `sum_along_rows`, where lane 4g + t has quarter t of each span.
template <int Cols>
PACKDOT_DEVICE int place_along(int query, int col) {
  constexpr int kSpan = span_of(Cols), kStrip = kSpan / 4;
  const int own = col % kStrip, pair = col / kSpan * (kStrip / 2) + own / 16 * 8 + own % 8;
  return pair / 2 * 4 * kWarp + (4 * query + col / kStrip % 4) * 4 + pair % 2 * 2 + own / 8 % 2;
}

/// scores[query][row] = Σ operand[query][col] · matrix[row][col]. A strip has a 32nd as many octets
/// as a span has columns.
template <class Strip, int Rows, int Cols, DType Type>
PACKDOT_DEVICE void sum_along_rows(const PageReading& reading, const std::byte* page,
                                   const StepTerms* operand, float* scores) {
  constexpr int kPitch = TokenPlan::kScorePitch, kSpan = span_of(Cols);
  const int lane = threadIdx.x % kWarp;
  float* own = scores + lane % 4 * 2 * kPitch + lane / 4;
#pragma unroll 1
  for (int span = 0; span < Cols; span += kSpan) {
    const Strip strip(reading, page, lane / 4, span + lane % 4 * (kSpan / 4));
    uint2 terms[kSpan / 16];
#pragma unroll
    for (int step = 0; step < kSpan / 16; ++step) terms[step] = operand[span / 16 + step][lane];
#pragma unroll 2
    for (int first = 0; first < Rows; first += 16) {
      const auto score = [&](int i) -> float& { return own[i % 2 * kPitch + first + i / 2 * 8]; };
      const typename Strip::Row rows[2] = {strip.load(first), strip.load(first + 8)};
      float sums[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = span > 0 ? score(i) : 0.0F;
#pragma unroll
      for (int n = 0; n < kSpan / 64; ++n) {
        uint32_t pairs[2][8];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          strip.decode(rows[i].octets[2 * n], rows[i].octets[2 * n + 1],
                       strip.factors(rows[i], rows[i]), pairs[i]);
        }
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
          const uint2 term = terms[4 * n + i / 2];
          mma_of<Type>(sums, {pairs[0][i], pairs[1][i], pairs[0][i + 1], pairs[1][i + 1]}, term.x,
                       term.y);
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) score(i) = sums[i];
    }
  }
}

/// Lane 4g + t has eighth g of the columns, for queries 2t and 2t + 1.
template <int Cols>
struct ColumnSums {
  static constexpr int kOwn = Cols / 8;

  float tiles[Cols / 16][4] = {};

  PACKDOT_DEVICE float& at(int query, int col) { return tiles[col / 2][col % 2 * 2 + query]; }

  /// As rows of `pitch` floats, one for each query.
  PACKDOT_DEVICE void store(float* to, int pitch) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      auto* own = reinterpret_cast<float4*>(to + (lane % 4 * 2 + query) * pitch + lane / 4 * kOwn);
#pragma unroll
      for (int i = 0; i < kOwn; i += 4) {
        own[i / 4] = {at(query, i), at(query, i + 1), at(query, i + 2), at(query, i + 3)};
      }
    }
  }
};

/// sums[query][col] += Σ operand[query][row] · matrix[row][col]. A strip has Cols / 64 octets.
template <class Strip, int Rows, DType Type, int Cols>
PACKDOT_DEVICE void sum_across_rows(const PageReading& reading, const std::byte* page,
                                    const StepTerms* operand, ColumnSums<Cols>& sums) {
  const int lane = threadIdx.x % kWarp;
  const Strip strip(reading, page, lane % 4 * 2, lane / 4 * (Cols / 8));
#pragma unroll 2
  for (int first = 0; first < Rows; first += 16) {
    const typename Strip::Row rows[2][2] = {{strip.load(first), strip.load(first + 1)},
                                            {strip.load(first + 8), strip.load(first + 9)}};
    const uint2 term = operand[first / 16][lane];
#pragma unroll
    for (int n = 0; n < Cols / 64; ++n) {
      uint32_t pairs[2][8];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        strip.decode(rows[i][0].octets[n], rows[i][1].octets[n],
                     strip.factors(rows[i][0], rows[i][1]), pairs[i]);
      }
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        mma_of<Type>(sums.tiles[4 * n + i / 2],
                     {pairs[0][i], pairs[0][i + 1], pairs[1][i], pairs[1][i + 1]}, term.x, term.y);
      }
    }
  }
}

/// Turbo3's orthonormal Hadamard transform of each `group` elements. A lane has `Count` of them,
/// `at(i)`, and the lane `LaneStep` further on has the next.
template <int Count, int LaneStep, class At>
PACKDOT_DEVICE void rotate_groups(int group, At at) {
  const float factor = rsqrtf(static_cast<float>(group));
#pragma unroll
  for (int half = 1; half < Count; half *= 2) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if ((i & half) != 0) continue;
      const float low = at(i), high = at(i + half);
      at(i) = low + high, at(i + half) = low - high;
    }
  }
  for (int lanes = LaneStep; lanes * Count < group * LaneStep; lanes *= 2) {
    const float sign = (threadIdx.x & lanes) == 0 ? 1.0F : -1.0F;
#pragma unroll
    for (int i = 0; i < Count; ++i) at(i) = sign * at(i) + __shfl_xor_sync(kAllLanes, at(i), lanes);
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) at(i) *= factor;
}

}  // namespace packdot::cuda
