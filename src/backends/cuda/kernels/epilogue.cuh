#pragma once

#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/linear.h"

namespace packdot::cuda {

/// Adds a block's partial sums and writes its outputs. `sums` is [Parts][Tokens][Pitch], and a row
/// of it has the block's `Half` rows from each half of the matrix.
///
/// A thread keeps one row of each half, so their constants are read once and a warp's stores are
/// contiguous.
template <int Threads, int Parts, int Tokens, int Half, int Pitch>
PACKDOT_DEVICE void write_outputs(const MatmulArgs& args, const float* sums, int first_row,
                                  int first_token, int tokens) {
  constexpr int kStep = Threads / Half;
  // y may be the residual, so the compiler cannot move a load past a store: batch them by hand.
  constexpr int kBatch = std::clamp(Tokens / kStep, 1, 8);
  const Epilogue& e = args.epilogue;
  const TiledMatrix& w = args.weights;
  const int column = threadIdx.x % Half;
  const int own_token = threadIdx.x / Half;
  const int lower = first_row + column;
  if (lower >= w.half_rows() || own_token >= tokens) return;

  // With an odd number of rows the last upper one is missing; its twin stands in, unwritten.
  const bool has_upper = lower + w.half_rows() < w.rows;
  const int row[2] = {lower, has_upper ? lower + w.half_rows() : lower};
  const bool two_outputs = has_upper && !e.swiglu;
  const int output[2] = {lower, two_outputs ? row[1] : lower};
  float scale[2], bias[2], gate[2];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    scale[h] = w.row_scales ? w.row_scales[row[h]] : 1.0F;
    bias[h] = e.bias ? load_element(e.bias, 0, row[h]) : 0.0F;
    gate[h] = e.gate ? load_element(e.gate, 0, output[h]) : 1.0F;
  }

#pragma unroll 1
  for (int first = own_token; first < tokens; first += kBatch * kStep) {
    float residual[kBatch][2] = {};
    if (e.residual) {
      with_constant_type(e.residual.type, [&](DType type) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (first + i * kStep >= tokens) continue;
          const std::byte* from = e.residual.row(first_token + first + i * kStep);
#pragma unroll
          for (int h = 0; h < 2; ++h) residual[i][h] = load_element(from, type, output[h]);
        }
      });
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int token = first + i * kStep;
      if (token >= tokens) break;
      const int m = first_token + token;
      const float token_scale = e.token_scales ? e.token_scales[m] : 1.0F;
      float value[2] = {};
#pragma unroll
      for (int h = 0; h < 2; ++h) {
#pragma unroll
        for (int part = 0; part < Parts; ++part) {
          value[h] += sums[(part * Tokens + token) * Pitch + h * Half + column];
        }
        value[h] = fmaf(value[h] * token_scale, scale[h], bias[h]);
      }
      if (e.swiglu) value[0] = silu(value[0]) * value[1];
      store_element(e.y, m, output[0], fmaf(gate[0], value[0], residual[i][0]));
      if (two_outputs) store_element(e.y, m, output[1], fmaf(gate[1], value[1], residual[i][1]));
    }
  }
}

}  // namespace packdot::cuda
