#include <algorithm>
#include <limits>
#include <numeric>
#include <set>

#include "formats/catalog.h"
#include "formats/unpack.h"
#include "formats/weights.h"
#include "support/refusal.h"

namespace packdot {
namespace {

constexpr int64_t kCols = 512;

std::vector<float> round_trip(std::span<const float> values, Format format, int64_t cols = kCols,
                              const QuantizeOptions& options = {}) {
  return dequantize(quantize(values, std::ssize(values) / cols, cols, format, options));
}

double rms(std::span<const float> values) {
  return rms_error(values, std::vector<float>(values.size()));
}

class EveryFormat : public testing::TestWithParam<Format> {
 protected:
  const Format format = GetParam();
  const Scheme& scheme = scheme_of(layout_of(random_matrix(format, 1, kCols, 0)).scheme);
  /// Scales of E4M3 saturate; those of f32's range never overflow.
  const bool f16_range =
      format == Format::F16 || scheme.scale == ScaleKind::F16 || scheme.has_supers();
};

std::vector<Format> formats() {
  std::vector<Format> result;
  for (const FormatInfo& info : all_formats()) {
    if (!info.read_only) result.push_back(info.format);
  }
  return result;
}

INSTANTIATE_TEST_SUITE_P(, EveryFormat, testing::ValuesIn(formats()), [](const auto& test) {
  return std::string(format_info(test.param).name);
});

TEST_P(EveryFormat, ErrorSuitsItsBits) {
  // Uniform levels over ±3 deviations would give 1.7 · 2^-bits.
  // E4M3 spends half of its bits on the exponent.
  const double bound = scheme.dense()                  ? 0x1p-8
                       : scheme.code == CodeKind::E4M3 ? 0x1p-5
                       : scheme.bits <= 2              ? 0.9
                                                       : 2.2 / (1 << scheme.bits);
  const std::vector<float> values = normal_values(8 * kCols, 0.1F);
  EXPECT_LT(rms_error(round_trip(values, format), values), bound * rms(values));
}

TEST_P(EveryFormat, KeepsConstantRows) {
  for (const float value : {0.0F, 0.75F, -0.75F}) {
    for (const float weight : round_trip(std::vector(kCols, value), format)) {
      ASSERT_NEAR(weight, value, 0.01 * std::abs(value));
    }
  }
}

TEST_P(EveryFormat, TinyValuesStayTiny) {
  for (const float deviation : {1e-9F, 1e-25F, 1e-38F, 1e-44F}) {
    for (const float weight : round_trip(normal_values(kCols, deviation), format)) {
      ASSERT_LE(std::abs(weight), 10 * deviation);
    }
  }
}

TEST_P(EveryFormat, HugeValuesAreRefusedOrStayFinite) {
  for (const float deviation : {1e10F, 1e25F, 8e37F}) {
    const std::vector<float> values = normal_values(kCols, deviation);
    if (f16_range) {
      EXPECT_TRUE(refuses([&] { round_trip(values, format); }, "too large"));
    } else {
      EXPECT_LE(rms_error(round_trip(values, format), values), rms(values));
    }
  }
}

TEST_P(EveryFormat, RefusesWhatIsNotFinite) {
  using Limits = std::numeric_limits<float>;
  for (const float bad : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity()}) {
    std::vector<float> values = normal_values(3 * kCols);
    values[kCols + 7] = bad;
    EXPECT_TRUE(refuses([&] { round_trip(values, format); }, "row 1: it has a weight that is not"));
  }
}

TEST_P(EveryFormat, RandomWeightsAreCentredAndUseEveryCode) {
  const PackedMatrix matrix = random_matrix(format, 64, 4096, 7);
  const std::vector<float> values = dequantize(matrix);
  EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0) / std::ssize(values), 0.0, 1e-3);
  EXPECT_NEAR(rms(values), 0.0175, 0.0075);

  const RowSource source({matrix});
  UnpackedRow row(source.layout(), matrix.cols);
  source.unpack(0, row);
  // Some formats cannot hold one code: +2 or -128.
  const std::set<uint8_t> codes(row.codes.begin(), row.codes.end());
  // FP8 with no scale has only so many codes that are as small as weights.
  EXPECT_GE(codes.size(),
            is_plain_fp8(format) ? 40 : std::max(2, (1 << std::min(scheme.bits, 8)) - 1));
}

TEST_P(EveryFormat, ThreadsDoNotChangeTheBytes) {
  const PackedMatrix one = random_matrix(format, 300, kCols, 1, {.threads = 1});
  EXPECT_TRUE(same_bytes(random_matrix(format, 300, kCols, 1, {.threads = 2}).data, one.data));
  EXPECT_FALSE(same_bytes(random_matrix(format, 300, kCols, 2).data, one.data));
  const PackedMatrix source =
      is_plain_fp8(format) ? quantize(one, Format::F32) : one;  // or it is kept
  EXPECT_TRUE(same_bytes(quantize(source, format, {.threads = 2}).data,
                         quantize(dequantize(one), 300, kCols, format, {.threads = 1}).data));
}

TEST(Quantize, TernaryWeightsMoveBetweenLayoutsWithoutLoss) {
  using enum Format;
  const std::vector<float> values = round_trip(normal_values(4 * kCols), PQ2_0);
  for (const Format format : {Q2_0, TQ2_0_G128, PTQ1_0, TERNARY_SOA}) {
    EXPECT_EQ(round_trip(values, format), values) << format_info(format).name;
  }
  EXPECT_EQ(round_trip(values, Q1_0_SOA), round_trip(values, Q1_0));
}

TEST(Quantize, ZeroPointsKeepZeroAndRoundToTheNearestLevel) {
  for (const int group : {16, 128, 1024}) {
    constexpr int64_t kOddCols = 333;
    std::vector<float> values = normal_values(3 * kOddCols);
    values[5] = 0.0F;
    const std::vector<float> result = round_trip(values, Format::Q4_ZP, kOddCols, {.group = group});
    EXPECT_EQ(round_trip(values, Format::Q4_ZP_T, kOddCols, {.group = group}), result);
    EXPECT_EQ(result[5], 0.0F);
    const auto [low, high] = std::ranges::minmax(values);
    for (size_t i = 0; i < values.size(); ++i) {
      ASSERT_NEAR(result[i], values[i], 0.51 * (high - low) / 15) << group;
    }
  }
}

TEST(Quantize, RefusesBadShapesAndOptions) {
  const std::vector<float> values(96);
  EXPECT_TRUE(refuses([&] { quantize(values, 2, 32, Format::Q4_0); }, "needs 256 bytes"));
  EXPECT_TRUE(refuses([&] { quantize(values, 2, 48, Format::Q4_0); }, "multiple of 32, not 48"));
  EXPECT_TRUE(refuses([&] { quantize(values, 1, 96, Format::Q4_ZP, {.group = 24}); }, "not 24"));
  EXPECT_TRUE(refuses([&] { random_matrix(Format::F16, 4, 0, 1); }, "not 4 by 0"));
}

}  // namespace
}  // namespace packdot
