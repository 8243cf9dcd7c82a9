#include <gtest/gtest.h>

#include <cmath>

#include "core/check.h"
#include "ops/image_cases.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;
using Ops = std::vector<Op>;

PACKDOT_DEVICE_SUITE(ImageOp);

TEST_P(ImageOp, GroupNormFactors) {
  struct Case {
    int64_t pixels, channels;
    int groups;
    DType type;
    Placing placing;
    double mean, spread;
  };
  constexpr Case kCases[] = {
      {1, 64, 2, F32, Packed, 0, 1},       {700, 128, 32, F32, Packed, 0, 1},
      {257, 21, 7, F16, Misaligned, 3, 1}, {513, 32, 32, BF16, Strided, 0, 1e5},
      {5000, 8, 1, F32, Packed, 1000, 1},  {300, 12, 4, F32, Packed, 2, 0},
      {9001, 520, 4, BF16, Packed, 1, 4}};
  Random random(1);
  for (const auto& [pixels, channels, groups, type, placing, mean, spread] : kCases) {
    SCOPED_TRACE(fmt::format("{} x {} in {} groups", pixels, channels, groups));
    const Array x = Array::random(random, type, pixels, channels, mean - spread, mean + spread);
    const Array weight = Array::random(random, type, 1, channels);
    const Array bias = Array::random(random, F32, 1, channels);
    // A run's mean is good to about 2^-21 of its size, which the joined variance feels.
    const double deviation = std::max(spread / std::sqrt(3), 1e-3);
    const double factor = (0x1p-19 + 0x1p-23 * mean / deviation) / deviation;
    const double term = 0x1p-19 + mean * (factor + 0x1p-21 / deviation);
    const Placing where = placing;
    const int count = groups;
    expect_matches_reference(device(), [&](Stage& stage) -> Ops {
      const Tensor y = stage.out(Array::poison(F32, 2, x.cols), where,
                                 [&](int64_t row, int64_t) { return row == 0 ? factor : term; });
      return {GroupNormFactors{stage.in(x, where), stage.in(weight, where), stage.in(bias, where),
                               y, count}};
    });
  }
}

TEST_P(ImageOp, Convolution) {
  constexpr ConvolutionCase kCases[] = {{1, 1, 1, 1, 3},
                                        {9, 25, 8, 3, 3, Format::BF16},
                                        {3, 50, 5, 33, 3, Format::F16, F16, Misaligned},
                                        {17, 2, 32, 16, 1, Format::F32, BF16, Strided},
                                        {2, 3, 400, 40, 3},
                                        {2, 7, 1100, 17, 1, Format::BF16}};
  for (const ConvolutionCase& test : kCases) {
    for (const int extras : {0, kFactors | kBias, kUpsample | kBias, kSilu | kResidual,
                             kFactors | kSilu | kUpsample | kBias | kInPlace}) {
      expect_convolution(device(), test, extras);
    }
  }
}

TEST_P(ImageOp, WideAttention) {
  constexpr WideAttentionCase kCases[] = {{1, 1, 1, F32, Packed, 1},
                                          {35, 70, 512, F32, Strided, 2},
                                          {17, 33, 37, F16, Misaligned, 2},
                                          {64, 200, 128, BF16, Packed, 1},
                                          {5, 100, 64, F32, Packed, 12}};
  for (const WideAttentionCase& test : kCases) expect_wide_attention(device(), test);
}

TEST(ReferenceImage, ConvolutionTakesTapsInReadingOrderAndPadsAfterTheFactors) {
  Stage stage(reference_device());
  const std::vector<float> taps = {1, 0, 0, 0, 10, 100, 0, 1000, 0};
  const Convolution op = {
      .x = stage.in(Array::of(F32, 4, 1, [](int64_t pixel, int64_t) { return pixel; })),
      .width = 2,
      .weights = stage.device().load(quantize(taps, 1, 9, Format::F32)),
      .y = stage.out(Array::poison(F32, 4, 1)),
      .factors = stage.in(Array::of(F32, 2, 1, [](int64_t, int64_t) { return 1; }))};
  stage.device().run(op);
  EXPECT_EQ(stage.read(op.y).values, (std::vector<double>{3210, 4020, 430, 41}));
}

}  // namespace
}  // namespace packdot
