#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>

#include "ops/harness.h"
#include "ops/sample_weights.h"
#include "support/devices.h"

namespace packdot {
namespace {

constexpr float kUnitScale = std::numbers::log2e_v<float>;

template <class T>
Array words_of(const std::vector<T>& rows) {
  return Array::of(DType::I32, std::ssize(rows), sizeof(T) / 4, [&](int64_t row, int64_t col) {
    return std::bit_cast<std::array<int32_t, sizeof(T) / 4>>(rows[row])[col];
  });
}

/// Flat, peaked, tied, tiny and vast logits in turn.
Array varied_logits(Random& random, int64_t rows, int64_t cols) {
  std::normal_distribution<double> normal;
  return Array::of(DType::F32, rows, cols, [&](int64_t row, int64_t col) {
    const double value = normal(random);
    switch (row % 7) {
      case 0: return value;
      case 1: return 5 * value;
      case 2: return std::round(2 * value);
      case 3: return col % 2 == 0 ? 0.0 : -0.0;
      case 4: return 1e-4 * value;
      case 5: return 100 * value;
      default: return 2 * value - 1000;
    }
  });
}

std::vector<SampleSettings> varied_settings(Random& random, int64_t rows) {
  const auto any = [&]<class T>(std::initializer_list<T> values) {
    return values.begin()[random() % values.size()];
  };
  std::vector<SampleSettings> all(rows);
  for (SampleSettings& row : all) {
    row = {.scale = any({0.0F, 1e-3F, 0.7F, kUnitScale, 2.0F, 3.0F, 1e6F}),
           .top_k = any({0, 0, 0, 1, 2, 40, 3000, INT32_MAX}),
           .top_p = any({1.0F, 1.0F, 0.95F, 0.9999F, 0.5F, 0.0F}),
           .min_p = any({0.0F, 0.0F, 0.0F, 0.05F, 1.0F}),
           .uniform = any({static_cast<uint32_t>(random()), static_cast<uint32_t>(random()),
                           static_cast<uint32_t>(random()), 0U, UINT32_MAX})};
  }
  return all;
}

PACKDOT_DEVICE_SUITE(SampleOp);

TEST_P(SampleOp, DrawsTheTokensOfTheReference) {
  Random random(1);
  for (const auto& [rows, cols, placing] : {std::tuple(9, 1, Placing::Packed),
                                            {140, 37, Placing::Misaligned},
                                            {140, 5003, Placing::Strided},
                                            {14, 151936, Placing::Packed}}) {
    SCOPED_TRACE(cols);
    const Array x = varied_logits(random, rows, cols);
    const Array settings = words_of(varied_settings(random, rows));
    expect_matches_reference(device(), [&, placing = placing](Stage& stage) -> std::vector<Op> {
      return {Sample{stage.in(x, placing), stage.in(settings, placing),
                     stage.out(Array::indices(std::vector<int32_t>(x.rows, -9)))}};
    });
  }
}

TEST_P(SampleOp, AppliesBiasesAndMasksAndListsLogprobs) {
  constexpr int kListed = 20;
  Random random(2);
  for (const std::pair<int, int>& shape : {std::pair(56, 7), {56, 4099}, {14, 20003}}) {
    const int rows = shape.first;
    const int cols = shape.second;
    SCOPED_TRACE(cols);
    Array x = varied_logits(random, rows, cols);
    x.at(9, cols - 1) = NAN;
    x.at(10, 0) = -INFINITY;
    const Array masks = Array::of(DType::I32, 3, mask_words(cols), [&](int64_t row, int64_t) {
      return static_cast<int32_t>(row == 0 ? random() : row == 1 ? random() & 4 : 0);
    });
    std::vector<SampleSettings> settings = varied_settings(random, rows);
    std::vector<LogitBias> biases;
    for (int m = 0; m < rows; ++m) {
      SampleSettings& row = settings[m];
      row.positive_factor = 1 / 1.3F;
      row.negative_factor = 1.3F;
      row.first_bias = static_cast<int32_t>(biases.size());
      for (int token = -1; m % 3 != 0 && token < cols + 2;
           token += 1 + static_cast<int>(random() % 5)) {
        const auto offset =
            static_cast<float>(random() % 9 == 0 ? -INFINITY : uniform(random, -2, 2));
        biases.push_back({token, offset, static_cast<int32_t>(random() % 2)});
      }
      row.biases = m == rows - 1 ? INT32_MAX : static_cast<int32_t>(biases.size()) - row.first_bias;
      row.mask = m % 5 - 1;
      row.token = m % 11 == 0 ? cols / 2 : m % 11 == 1 ? cols : -1;
      row.alternatives = std::array{-1, 0, 5, 99}[m % 4];
    }
    // The exponentials are within 2⁻²⁰, and the difference of two logits is rounded once.
    const auto tolerance = [](int64_t row, int64_t) { return row % 7 == 5 ? 1e-4 : 1e-5; };
    expect_matches_reference(device(), [&](Stage& stage) -> std::vector<Op> {
      return {Sample{stage.in(x), stage.in(words_of(settings)),
                     stage.out(Array::indices(std::vector<int32_t>(rows, -9))),
                     stage.in(words_of(biases)), stage.in(masks, Placing::Strided),
                     stage.out(Array::random(random = Random(3), DType::F32, rows, 1 + kListed),
                               Placing::Strided, tolerance),
                     stage.out(Array::poison(DType::I32, rows, kListed))}};
    });
  }
}

// Evenly spaced random numbers, so each count is within one of its expectation.
TEST_P(SampleOp, FollowsTheDistribution) {
  constexpr int kDraws = 1000;
  const std::vector<double> logits = {0.5, 2, -1, 1, 3, -4, 1.5};
  Stage stage(device());
  std::vector<SampleSettings> settings(kDraws,
                                       {.scale = kUnitScale / 2, .top_k = 6, .top_p = 0.8F});
  for (int i = 0; i < kDraws; ++i) settings[i].uniform = UINT32_MAX / kDraws * i;
  const Tensor tokens = stage.out(Array::poison(DType::I32, 1, kDraws));
  device().run(Sample{
      stage.in(Array::of(DType::F32, kDraws, 7, [&](int64_t, int64_t t) { return logits[t]; })),
      stage.in(words_of(settings)), tokens});
  double kept = 0;
  for (const double logit : logits) kept += logit >= 1 ? std::exp(logit / 2) : 0;
  const std::vector<double> drawn = stage.read(tokens).values;
  for (int token = 0; token < 7; ++token) {
    const double expected = logits[token] >= 1 ? kDraws * std::exp(logits[token] / 2) / kept : 0;
    EXPECT_NEAR(std::ranges::count(drawn, token), expected, expected > 0 ? 1.1 : 0) << token;
  }
}

TEST(SampleWeights, FollowTheExponential) {
  EXPECT_EQ(weight_of(0, 1), kTopWeight);
  for (int step = 0; step < 31 << 12; ++step) {
    const float drop = static_cast<float>(step) / 4096;
    const double exact = std::exp2(31.0 - drop);
    ASSERT_NEAR(weight_of(drop, 1), exact, 1e-4 * exact + 1) << drop;
    ASSERT_GE(weight_of(drop, 1), 1);
  }
}

}  // namespace
}  // namespace packdot
