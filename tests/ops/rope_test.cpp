#include "packdot/rope.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/refusal.h"

namespace packdot {
namespace {

using Floats = std::vector<float>;

TEST(RopeTable, PlainLinearAndDivided) {
  EXPECT_EQ(rope_table({.head_size = 8}).frequencies, (Floats{1, 0.1F, 0.01F, 0.001F}));
  const RopeTable scaled = rope_table({.head_size = 4,
                                       .base = 16,
                                       .scaling = RopeScaling::Linear,
                                       .factor = 2,
                                       .divisors = {1, 8}});
  EXPECT_EQ(scaled.frequencies, (Floats{0.5F, 1.0F / 64}));
  EXPECT_EQ(scaled.magnitude, 1);
}

TEST(RopeTable, YarnRampsBetweenTwoPairs) {
  // Over 8192 positions, pair 17.2 turns 32 times and pair 33.2 once.
  const Floats plain = rope_table({.head_size = 128, .base = 1e6}).frequencies;
  const RopeTable yarn = rope_table({128, 1e6, RopeScaling::Yarn, 4, 8192});
  EXPECT_EQ(yarn.frequencies[17], plain[17]);
  EXPECT_FLOAT_EQ(yarn.frequencies[18], plain[18] * (1 - 0.75F / 17));
  EXPECT_FLOAT_EQ(yarn.frequencies[33], plain[33] * (1 - 0.75F * 16 / 17));
  EXPECT_EQ(yarn.frequencies[34], plain[34] / 4);
  EXPECT_FLOAT_EQ(yarn.magnitude, 1.1386294F);
}

TEST(RopeTable, YarnMayKeepTheFractionsOfItsEnds) {
  // The settings of gpt-oss. Over 4096 positions, pair 8.0928 turns 32 times and pair 17.3980 once.
  const Floats plain = rope_table({.head_size = 64, .base = 150000}).frequencies;
  RopeSettings settings = {64, 150000, RopeScaling::Yarn, 32, 4096};
  settings.truncate = false;
  const Floats yarn = rope_table(settings).frequencies;
  EXPECT_EQ(yarn[8], plain[8]);
  for (const int j : {9, 17})
    EXPECT_NEAR(yarn[j] / plain[j], 1 - 31.0 / 32 * (j - 8.0928) / (17.3980 - 8.0928), 1e-4);
  EXPECT_EQ(yarn[18], plain[18] / 32);
}

TEST(RopeTable, Llama3KeepsFastPairsAndSlowsTheRest) {
  // Over 1571 positions the four pairs turn about 250, 25, 2.5 and 0.25 times.
  const Floats divisors = llama3_divisors(8, 10000, {.original_context = 1571});
  EXPECT_EQ(divisors[0], 1);
  EXPECT_EQ(divisors[1], 1);
  EXPECT_NEAR(divisors[2], 1 / (0.5 + 0.5 / 8), 1e-3);
  EXPECT_EQ(divisors[3], 8);
}

TEST(RopeTable, RefusesWhatHasNoMeaning) {
  const auto refused = [](const RopeSettings& settings, std::string_view cause) {
    return refuses([&] { rope_table(settings); }, cause);
  };
  EXPECT_TRUE(refused({.head_size = 7}, "must be even and 2 to 576, not 7"));
  EXPECT_TRUE(refused({.head_size = 4, .base = NAN}, "the base must be above 1, not nan"));
  EXPECT_TRUE(refused({.head_size = 4, .factor = -2}, "factor must be positive, not -2"));
  EXPECT_TRUE(refused({.head_size = 4, .scaling = RopeScaling::Yarn}, "the original context"));
  EXPECT_TRUE(refused({.head_size = 4, .divisors = {1}}, "2 pairs cannot have 1 divisors"));
  EXPECT_TRUE(refused({.head_size = 4, .divisors = {1, 0}}, "a divisor must be positive, not 0"));
}

}  // namespace
}  // namespace packdot
