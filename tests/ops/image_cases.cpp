#include "ops/image_cases.h"

#include <gtest/gtest.h>

#include <cmath>

#include "core/check.h"

namespace packdot {

using enum DType;
using Ops = std::vector<Op>;

void expect_convolution(const Device& device, const ConvolutionCase& test, int extras) {
  SCOPED_TRACE(fmt::format("{} x {}, {} to {} channels, side {}, extras {}", test.height,
                           test.width, test.channels, test.outputs, test.side, extras));
  Random random(extras);
  const int64_t taps = test.channels * test.side * test.side;
  const int64_t pixels = test.height * test.width * (extras & kUpsample ? 4 : 1);
  const PackedMatrix weights = random_matrix(test.format, test.outputs, taps, 1);
  const auto optional = [&](int extra, DType type, int64_t rows, int64_t cols) {
    return extras & extra ? Array::random(random, type, rows, cols) : Array{};
  };
  const Array x = Array::random(random, test.type, test.height * test.width, test.channels, -4, 4);
  const Array factors = optional(kFactors, F32, 2, test.channels);
  const Array bias = optional(kBias, test.type, 1, test.outputs);
  const Array residual = optional(kResidual | kInPlace, test.type, pixels, test.outputs);
  // Inputs stay below 5, and weights below 2^-5.
  const double size = 5 * 0x1p-5 * std::sqrt(taps);
  double bound = 0x1p-21 + 0x1p-19 * size;
  if (Precision::of(device).half_operands) {
    // The root mean square of a term is at most a third of its bound, and both factors are rounded.
    bound += kSigmas * rounding_noise(test.format == Format::BF16 ? BF16 : F16) * size / 2;
    if (extras & kInPlace && test.type == BF16) bound += 0x1p-8;  // t is rounded before it is added
  }
  expect_matches_reference(device, [&](Stage& stage) -> Ops {
    const Tensor y =
        stage.out(extras & kInPlace ? residual : Array::poison(test.type, pixels, test.outputs),
                  test.placing, [&](int64_t, int64_t) { return bound; });
    return {Convolution{.x = stage.in(x, test.placing),
                        .width = test.width,
                        .weights = stage.device().load(weights),
                        .y = y,
                        .factors = stage.in(factors, test.placing),
                        .silu = (extras & kSilu) != 0,
                        .upsample = (extras & kUpsample) != 0,
                        .bias = stage.in(bias, test.placing),
                        .residual = extras & kInPlace ? y : stage.in(residual, test.placing)}};
  });
}

void expect_wide_attention(const Device& device, const WideAttentionCase& test) {
  SCOPED_TRACE(fmt::format("{} queries, {} keys of {}", test.queries, test.keys, test.size));
  Random random(test.keys);
  const Array q = Array::random(random, F32, test.queries, test.size, -test.reach, test.reach);
  const Array k = Array::random(random, test.type, test.keys, test.size, -test.reach, test.reach);
  const Array v = Array::random(random, test.type, test.keys, test.size);
  // The error of a score grows with its size, and moves the shares of values below 1.
  double bound = 0x1p-20 * (1 + test.reach * test.reach);
  if (Precision::of(device).half_operands) {
    const double noise = rounding_noise(test.type == BF16 ? BF16 : F16);
    bound += kSigmas * noise * (1 + test.reach * test.reach) / 3;
  }
  expect_matches_reference(device, [&](Stage& stage) -> Ops {
    return {WideAttention{stage.in(q, test.placing), stage.in(k), stage.in(v),
                          stage.out(Array::poison(test.type, q.rows, q.cols), test.placing,
                                    [&](int64_t, int64_t) { return bound; })}};
  });
}

}  // namespace packdot
