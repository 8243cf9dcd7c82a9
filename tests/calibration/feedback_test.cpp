#include "calibration/feedback.h"

#include <gtest/gtest.h>

#include <random>

#include "formats/group_rounder.h"
#include "support/refusal.h"

namespace packdot::calibration {
namespace {

constexpr int64_t kRows = 24, kCols = 256;

Floats normal(int64_t rows, int64_t cols, uint32_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> draw;
  return Floats::NullaryExpr(rows, cols, [&] { return draw(random); });
}

class Feedback : public testing::Test {
 protected:
  Floats times(const Floats& x, const Floats& matrix) const {
    Floats y = Floats::Zero(x.rows(), matrix.rows());
    products.add_exact(y, x, matrix);
    return y;
  }

  /// Tokens that lie mostly in 32 directions.
  Floats tokens(int64_t count, uint32_t seed) const {
    return times(normal(count, 32, seed), normal(kCols, 32, 0)) + normal(count, kCols, seed + 1);
  }

  /// On other tokens than those that the rounding saw.
  float loss(const PackedMatrix& rounded, const Floats& wanted) const {
    return times(tokens(64, 9), floats_of(rounded) - wanted).squaredNorm();
  }

  const Products products = {Device::open("cpu"), 0};
  const Floats weights = 0.05F * normal(kRows, kCols, 1);
  const Floats x = tokens(1024, 2);
};

TEST_F(Feedback, MomentsAreThoseOfTheTokens) {
  const Floats wide = normal(77, 1056, 3), a = normal(77, 5, 4);
  const Moments moments = products.moments(wide, a);
  const Floats covariance = times(wide.transpose(), wide.transpose());
  const Floats lower = (moments.covariance - covariance).triangularView<Eigen::Lower>();
  EXPECT_LT(lower.norm(), 0.01 * covariance.norm());
  const Floats cross = times(a.transpose(), wide.transpose());
  EXPECT_LT((moments.cross.sum - cross).norm(), 0.01 * cross.norm());
}

TEST_F(Feedback, EveryFormatLosesFarLess) {
  const ErrorFeedback feedback(products, products.moments(x, {}).covariance, 0.01F);
  int formats = 0;
  for (const FormatInfo& info : all_formats()) {
    if (!can_weigh_errors(info.format)) continue;
    ++formats;
    const PackedMatrix rounded = feedback.round(as_matrix(weights), {}, info.format);
    EXPECT_EQ(rounded.format, info.format);
    EXPECT_LT(loss(rounded, weights),
              0.3 * loss(quantize(as_matrix(weights), info.format), weights))
        << info.name;
  }
  EXPECT_EQ(formats, 12);
}

TEST_F(Feedback, ItMakesUpForWhatTheInputsExplainAndNotForNoise) {
  const auto round = [&](const Floats& shortfall) {
    const Moments moments = products.moments(x, shortfall);
    return ErrorFeedback(products, moments.covariance, 0.01F)
        .round(as_matrix(weights), moments.cross, Format::Q8_0);
  };
  const Floats change = 0.01F * normal(kRows, kCols, 5);
  const Floats explained = times(x, change);
  const float unmended = loss(as_matrix(weights), weights + change);
  // The halves differ by a quarter or so, which holds back an eighth of the change or more.
  EXPECT_LT(loss(round(explained), weights + change), 0.05 * unmended);
  // Least squares would take in a quarter of it: 256 inputs for 1,024 tokens.
  const Floats noise = normal(x.rows(), kRows, 6) *
                       std::sqrt(explained.squaredNorm() / static_cast<float>(explained.size()));
  EXPECT_LT(loss(round(noise), weights), 0.1 * unmended);
}

TEST_F(Feedback, FewTokensOrNoneDoNoHarm) {
  const float plain = (floats_of(quantize(as_matrix(weights), Format::Q4_K)) - weights).norm();
  for (const int64_t count : {0, 1, 5}) {
    const ErrorFeedback feedback(products, products.moments(x.topRows(count), {}).covariance,
                                 kCols / (count + 1.0F));
    EXPECT_LT((floats_of(feedback.round(as_matrix(weights), {}, Format::Q4_K)) - weights).norm(),
              1.3 * plain)
        << count;
  }
  const Floats zeros = Floats::Zero(kRows, kCols);
  EXPECT_EQ(floats_of(ErrorFeedback(products, Floats::Ones(kCols, kCols), 0)
                          .round(as_matrix(zeros), {}, Format::Q2_K)),
            zeros);
  EXPECT_TRUE(refuses([&] { ErrorFeedback(products, Floats::Constant(kCols, kCols, NAN), 1); },
                      "not finite"));
}

TEST_F(Feedback, ImportanceMovesTheErrorToOtherColumns) {
  const Floats importance = (2 * normal(1, kCols, 7)).array().exp();
  const auto weighted = [&](const PackedMatrix& rounded) {
    return ((floats_of(rounded) - weights).array().square().rowwise() * importance.row(0).array())
        .sum();
  };
  for (const Format format :
       {Format::Q2_K, Format::Q3_K, Format::Q4_K, Format::IQ4_XS, Format::Q4_0, Format::Q5_1}) {
    const PackedMatrix rounded =
        quantize_weighted(as_matrix(weights), format, {importance.data(), kCols}, 0);
    EXPECT_LT(weighted(rounded), 0.6 * weighted(quantize(as_matrix(weights), format)))
        << format_info(format).name;
  }
}

}  // namespace
}  // namespace packdot::calibration
