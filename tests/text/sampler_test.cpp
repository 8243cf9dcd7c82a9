#include "packdot/sampler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "support/refusal.h"

namespace packdot {
namespace {

const SamplingOptions kUnfiltered = {.temperature = 1, .top_k = 0, .top_p = 1, .min_p = 0};

/// The probability of each token, from the definitions and with a full sort.
std::vector<double> expected(const std::vector<float>& logits, const SamplingOptions& options) {
  std::vector<Token> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](Token a, Token b) { return logits[a] > logits[b]; });
  if (options.top_k > 0) order.resize(std::min<size_t>(options.top_k, order.size()));
  const auto weight = [&](Token token) {
    return std::exp(double{logits[token] - logits[order[0]]} / options.temperature);
  };
  double total = 0;
  for (const Token token : order) total += weight(token);
  std::vector<double> probabilities(logits.size());
  double kept = 0;
  for (const Token token : order) {
    if (kept >= options.top_p * total || weight(token) < options.min_p) break;
    kept += probabilities[token] = weight(token);
  }
  for (double& probability : probabilities) probability /= kept;
  return probabilities;
}

TEST(Sampler, DrawsFromTheFilteredDistribution) {
  constexpr int kDraws = 20000;
  std::mt19937 random(3);
  std::vector<float> logits(60);
  std::ranges::generate(logits, [&] { return static_cast<float>(random() % 24) / 4; });
  for (const SamplingOptions& options :
       std::vector<SamplingOptions>{kUnfiltered,
                                    {},
                                    {.temperature = 3, .top_k = 7, .top_p = 1, .min_p = 0},
                                    {.temperature = 1, .top_k = 0, .top_p = 0.6F, .min_p = 0},
                                    {.temperature = 0.5F, .top_k = 100, .top_p = 1, .min_p = 0.2F},
                                    {.temperature = 2, .top_k = 20, .top_p = 0.9F, .min_p = 0.5F},
                                    {.temperature = 1, .top_k = 0, .top_p = 1e-20F, .min_p = 0}}) {
    Sampler sampler(options);
    std::vector<int> counts(logits.size());
    for (int i = 0; i < kDraws; ++i) ++counts[sampler.sample(logits)];
    const std::vector<double> probabilities = expected(logits, options);
    for (size_t token = 0; token < logits.size(); ++token) {
      const double p = probabilities[token];
      EXPECT_NEAR(counts[token], kDraws * p, 5 * std::sqrt(kDraws * p * (1 - p))) << token;
    }
  }
}

// With equal logits a draw is the top bits of SplitMix64, whose first outputs for seed 0 are
// 0xE220..., 0x6E78... and 0x06C4...
TEST(Sampler, ASeedFixesTheTokens) {
  const std::vector<float> logits(1 << 16, 2.5F);
  Sampler sampler(kUnfiltered);
  EXPECT_EQ(sampler.sample(logits), 0xE220);
  EXPECT_EQ(sampler.sample(logits), 0x6E78);
  EXPECT_EQ(sampler.sample(logits), 0x06C4);
  SamplingOptions other = kUnfiltered;
  other.seed = 1;
  EXPECT_NE(Sampler(other).sample(logits), 0xE220);
}

TEST(Sampler, ExtremesGiveTheLikeliestToken) {
  EXPECT_EQ(Sampler({.temperature = 0}).sample(std::vector<float>{1, 3, 2, 3}), 1);
  EXPECT_EQ(Sampler({.top_k = 1}).sample(std::vector<float>{1, 3, 2, 3}), 1);
  EXPECT_EQ(Sampler({.temperature = 1e-44F}).sample(std::vector<float>{1, 2, 1.5F}), 1);
  EXPECT_EQ(Sampler(kUnfiltered).sample(std::vector<float>{-3e38F, 3e38F, 0}), 1);
  EXPECT_EQ(Sampler(kUnfiltered).sample(std::vector<float>{-7}), 0);
}

TEST(Sampler, RefusesBadSettingsAndLogits) {
  EXPECT_TRUE(refuses([] { Sampler({.temperature = -1}); }, "temperature"));
  EXPECT_TRUE(refuses([] { Sampler({.temperature = NAN}); }, "temperature"));
  EXPECT_TRUE(refuses([] { Sampler({.top_k = -1}); }, "top-k"));
  EXPECT_TRUE(refuses([] { Sampler({.top_p = -0.1F}); }, "top-p"));
  EXPECT_TRUE(refuses([] { Sampler({.min_p = 1.5F}); }, "min-p"));
  EXPECT_TRUE(refuses([] { Sampler().sample({}); }, "0 logits"));
  for (const float temperature : {0.0F, 1.0F}) {
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      Sampler sampler({.temperature = temperature});
      EXPECT_TRUE(refuses([&] { sampler.sample(std::vector<float>{0, 1, bad}); }, "token 2"));
    }
  }
}

TEST(Sampler, PenaltiesFollowTheirDefinitions) {
  const std::vector<Token> tokens = {0, 1, 2, 2, 1, 2};
  const auto penalized = [&](const SamplingOptions& options) {
    std::vector<float> logits = {4, -4, 8, 2};
    Sampler(options).penalize(logits, {tokens, 2});
    return logits;
  };
  using Logits = std::vector<float>;
  EXPECT_EQ(penalized({.repetition_penalty = 2}), (Logits{2, -8, 4, 2}));
  EXPECT_EQ(penalized({.presence_penalty = 1}), (Logits{4, -5, 7, 2}));
  EXPECT_EQ(penalized({.frequency_penalty = 1}), (Logits{4, -5, 5, 2}));
  EXPECT_EQ(penalized({.repetition_penalty = 2, .frequency_penalty = 1, .penalty_window = 1}),
            (Logits{4, -4, 3, 2}));
  EXPECT_EQ(penalized({.repetition_penalty = 2, .penalty_window = 0}), (Logits{4, -4, 8, 2}));
  EXPECT_EQ(Sampler({.temperature = 0, .suppressed = {2, 0}}).sample(Logits{4, -4, 8, 2}), 3);
  EXPECT_TRUE(refuses([] { Sampler({.repetition_penalty = 0}); }, "repetition penalty"));
}

}  // namespace
}  // namespace packdot
