#include "packdot/evaluate.h"

#include <gtest/gtest.h>

#include <cmath>

#include "models/tiny_model.h"
#include "support/refusal.h"

namespace packdot {
namespace {

/// A model that ignores its input, and finds token 0 `odds` times as likely as each other one.
LanguageModel constant_model(float odds, int context) {
  Checkpoint checkpoint = TinyModel{}.checkpoint();
  std::vector<float> bias(kVocabulary);
  bias[0] = std::log(odds);
  set_tensor(checkpoint, "output_norm.weight", {256}, std::vector<float>(256));
  set_tensor(checkpoint, "output.bias", {kVocabulary}, bias);
  return {checkpoint, Device::open("reference"), {.context = context}};
}

TEST(Evaluation, ScoresTheSecondHalfOfWholeChunks) {
  LanguageModel model = constant_model(199, 6);  // 1/2 for token 0, and 1/398 for the others
  const std::vector<Token> text = {9, 9, 9, 9, 0, 0, 9, 9, 9, 9, 0, 7, 9, 9, 9, 9, 9};
  int reports = 0;
  const Evaluation all = evaluate(model, text, {}, [&](const Evaluation&) { ++reports; });
  EXPECT_EQ(reports, 2);
  EXPECT_EQ(all.scored_tokens, 4);
  EXPECT_NEAR(all.perplexity, std::pow(2 * 2 * 2 * 398, 0.25), 1e-5);
  EXPECT_NEAR(all.perplexity_error, all.perplexity * std::log(199) / 4, 1e-5);
  EXPECT_NEAR(evaluate(model, text, {.chunks = 1}).perplexity, 2, 1e-5);

  EXPECT_NEAR(evaluate(model, std::vector{0, 7}).perplexity, 398, 1e-3);
  EXPECT_TRUE(refuses([&] { evaluate(model, std::vector{0}); }, "at least 2 tokens"));
  EXPECT_TRUE(refuses([&] { evaluate(model, std::vector{0, 200}); }, "token 200 is outside"));
}

TEST(Evaluation, ComparesWithAReference) {
  LanguageModel model = constant_model(199, 8);
  const std::vector<Token> text(8, 0);
  for (const auto& [odds, agreement] : {std::pair{597.0F, 1}, {0.5F, 0}}) {
    LanguageModel reference = constant_model(odds, 8);
    const Evaluation result = evaluate(model, text, {.reference = &reference});
    const double p = odds / (odds + 199);
    EXPECT_NEAR(result.kl_divergence, p * std::log(2 * p) + (1 - p) * std::log(2 * (1 - p)), 1e-6);
    EXPECT_NEAR(result.reference_perplexity * p, 1, 1e-6);
    EXPECT_EQ(result.top1_agreement, agreement);
  }
}

TEST(Evaluation, EveryChunkBeginsWithTheStartToken) {
  LanguageModel model(TinyModel{}.checkpoint(), Device::open("reference"), {.context = 5});
  std::vector<Token> text = random_tokens(10);
  const double replaced = evaluate(model, text, {.start_token = 3}).perplexity;
  EXPECT_NE(evaluate(model, text).perplexity, replaced);
  text[0] = text[5] = 3;
  EXPECT_EQ(evaluate(model, text).perplexity, replaced);
}

}  // namespace
}  // namespace packdot
