#pragma once

#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/transposed.h"

namespace packdot::cuda {

/// Writes a warp's sums, which start `col` columns and `token` tokens into the job. sums[s] is a
/// strip of 16 columns, and its elements 4i to 4i + 3 are the MMA's fragment for 8 tokens from 8i.
template <int Strips, int Count>
PACKDOT_DEVICE void write_transposed(const TransposedArgs& args, const TransposedJob& job, int col,
                                     int token, float (&sums)[Strips][Count]) {
  const int lane = threadIdx.x % kWarp;
  // A lane has columns g and g + 8. One trade gives it two neighbours instead, so that a store of
  // the warp fills whole sectors.
  const bool odd = lane / 4 % 2 == 1;
  const auto for_each_pair = [&](auto body) {
#pragma unroll
    for (int i = 0; i < Strips * Count / 2; ++i) {
      const int strip = i % Strips, octet = i / Strips / 2, second = i / Strips % 2;
      float* own = &sums[strip][4 * octet + second];
      body(16 * strip, 8 * octet + second, own[0], own[2]);
    }
  };
  for_each_pair([&](int, int, float& left, float& right) {
    const float traded = __shfl_xor_sync(kAllLanes, odd ? left : right, 4);
    left = (odd ? traded : left) * args.weights.weight_divisor;
    right = (odd ? right : traded) * args.weights.weight_divisor;
  });

  col += job.first_col + lane / 4 + (odd ? 7 : 0);
  token += job.first_token + lane % 4 * 2;
  const int cols_left = args.weights.cols - col, tokens_left = args.tokens - token;
  std::byte* const row = args.y.row(int64_t{job.split} * args.tokens + token);
  with_constant_type(args.y.type, [&](DType type) {
    for_each_pair([&](int k, int m, float left, float right) {
      if (k < cols_left && m < tokens_left)
        store_aligned<2>(row + m * args.y.pitch + (col + k) * size_of(type), type, {left, right});
    });
  });
}

}  // namespace packdot::cuda
