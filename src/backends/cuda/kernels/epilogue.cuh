// From a product's sums to its outputs. A thread keeps one row of each half of the matrix, so that
// their constants are read once; x of a float2 is the lower row, and y the upper.
#pragma once

#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/linear.h"

namespace packdot::cuda {

class RowPair {
 public:
  RowPair() = default;

  /// Rows past the end repeat the last one.
  PACKDOT_DEVICE RowPair(const Epilogue& e, const TiledMatrix& w, int lower) {
    lower = min(lower, w.half_rows() - 1);
    // With an odd number of rows the last upper one is missing; its twin stands in, unwritten.
    const int upper = lower + w.half_rows() < w.rows ? lower + w.half_rows() : lower;
    outputs_ = {lower, e.swiglu ? lower : upper};
    scale_ = {w.weight_divisor, w.weight_divisor};
    if (w.row_scales) scale_ = {scale_.x * w.row_scales[lower], scale_.y * w.row_scales[upper]};
    if (e.bias) bias_ = load(e.bias.row(w.number), e.bias.type, {lower, upper});
    if (e.gate) gate_ = load(e.gate.data, e.gate.type, outputs_);
  }

  PACKDOT_DEVICE void scale(float2 factors) {
    scale_ = {scale_.x * factors.x, scale_.y * factors.y};
  }

  /// All but the residual.
  PACKDOT_DEVICE float2 finish(float2 sums, float token_scale, bool swiglu,
                               Activation activation = {}) const {
    const float lower = fmaf(sums.x * token_scale, scale_.x, bias_.x);
    const float upper = fmaf(sums.y * token_scale, scale_.y, bias_.y);
    return {gate_.x * (swiglu ? activate(activation, lower, upper) : lower), gate_.y * upper};
  }

  PACKDOT_DEVICE float2 residual(const Epilogue& e, int m, DType type) const {
    return load(e.residual.row(m), type, outputs_);
  }

  PACKDOT_DEVICE void store(const Epilogue& e, int m, float2 sums, float token_scale,
                            float2 residual) const {
    const float2 y = finish(sums, token_scale, e.swiglu, e.activation);
    const auto put = [&](int col, float value) {
      if (e.adds) return add_to_global(reinterpret_cast<float*>(e.y.row(m)) + col, value);
      store_element(e.y, m, col, value);
    };
    put(outputs_.x, y.x + residual.x);
    if (outputs_.y != outputs_.x) put(outputs_.y, y.y + residual.y);
  }

 private:
  static PACKDOT_DEVICE float2 load(const std::byte* row, DType type, int2 cols) {
    return {load_element(row, type, cols.x), load_element(row, type, cols.y)};
  }

  int2 outputs_;
  float2 scale_;
  float2 bias_ = {0.0F, 0.0F};
  float2 gate_ = {1.0F, 1.0F};
};

struct TokenRange {
  int first;
  int end;
  int step;
};

/// Writes the outputs of row `lower` and its twin for some tokens, given `sums_of(token)`.
///
/// y may be the residual, so the compiler cannot move a load past a store. The loads of `Batch`
/// tokens are therefore put together by hand, and ahead of their sums.
template <int Batch, class SumsOf>
PACKDOT_DEVICE void write_outputs(const Epilogue& e, const TiledMatrix& weights, int lower,
                                  const TokenRange& tokens, SumsOf sums_of) {
  if (lower >= weights.half_rows() || tokens.first >= tokens.end) return;
  const RowPair rows(e, weights, lower);
#pragma unroll 1
  for (int first = tokens.first; first < tokens.end; first += Batch * tokens.step) {
    const auto for_each_token = [&](auto body) {
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        if (const int m = first + i * tokens.step; m < tokens.end) body(i, m);
      }
    };
    float scales[Batch];
    float2 residual[Batch] = {};
    for_each_token([&](int i, int m) { scales[i] = e.token_scales ? e.token_scales[m] : 1.0F; });
    if (e.residual) {
      with_constant_type(e.residual.type, [&](DType type) {
        for_each_token([&](int i, int m) { residual[i] = rows.residual(e, m, type); });
      });
    }
    for_each_token([&](int i, int m) { rows.store(e, m, sums_of(m), scales[i], residual[i]); });
  }
}

}  // namespace packdot::cuda
