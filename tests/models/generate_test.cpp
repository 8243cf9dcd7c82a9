#include "packdot/generate.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "models/tiny_model.h"
#include "support/refusal.h"
#include "text/vocabularies.h"

namespace packdot {
namespace {

using Ids = std::vector<Token>;

class Generate : public testing::Test {
 protected:
  static constexpr int kContext = 600;

  Generation run(const Ids& prompt, const GenerationOptions& options) {
    return generate(model, sequence, Tokenizer(metadata), sampler, prompt, options);
  }

  Metadata metadata = byte_metadata(TinyModel::kVocabulary);
  LanguageModel model{
      TinyModel().checkpoint(), Device::open("cpu", {.threads = 1}), {.context = kContext}};
  Sequence sequence = model.new_sequence();
  Sampler sampler{{.temperature = 0}};
};

TEST_F(Generate, StreamsTheLikeliestTokensUpToTheLimit) {
  const Ids prompt = random_tokens(9);
  Ids expected = prompt;
  for (size_t fed = 0; expected.size() < prompt.size() + 12;) {
    const auto logits = model.logits({{{&sequence, std::span(expected).subspan(fed)}}});
    fed = expected.size();
    expected.push_back(static_cast<Token>(std::ranges::max_element(logits) - logits.begin()));
  }
  sequence.truncate(0);
  std::string streamed;
  const Generation answer =
      run(prompt, {.max_tokens = 12, .on_text = [&](std::string_view text) { streamed += text; }});
  EXPECT_EQ(answer.tokens, Ids(expected.begin() + 9, expected.end()));
  EXPECT_EQ(answer.reason, StopReason::Limit);
  EXPECT_EQ(answer.text, streamed);
  EXPECT_EQ(valid_prefix(streamed), streamed.size());
  EXPECT_EQ(answer.prefill_tokens, 9);
  EXPECT_EQ(answer.decode_steps, 11);
  EXPECT_TRUE(run(prompt, {.max_tokens = 0}).tokens.empty());
}

TEST_F(Generate, StopsBeforeAnEndToken) {
  sampler = Sampler({.temperature = 2});
  Ids tokens = run(random_tokens(5), {.max_tokens = 6}).tokens;
  metadata.set(keys::kAllEos, Ids{tokens[4]});
  tokens.erase(std::ranges::find(tokens, tokens[4]), tokens.end());
  sampler = Sampler({.temperature = 2});
  sequence.truncate(0);
  const Generation answer = run(random_tokens(5), {});
  EXPECT_EQ(answer.reason, StopReason::EndToken);
  EXPECT_EQ(answer.tokens, tokens);
}

TEST_F(Generate, ComputesOnlyWhatDiffersFromTheCache) {
  Ids prompt = random_tokens(20);
  run(prompt, {.max_tokens = 3});
  EXPECT_EQ(run(prompt, {.max_tokens = 3}).reused_tokens, 19);
  prompt[12] = (prompt[12] + 1) % TinyModel::kVocabulary;
  const Generation answer = run(prompt, {.max_tokens = 1});
  EXPECT_EQ(answer.reused_tokens, 12);
  EXPECT_EQ(answer.prefill_tokens, 8);
  EXPECT_TRUE(std::ranges::equal(sequence.tokens(), prompt));
}

TEST_F(Generate, CanBeCancelledWithinThePromptAndResumed) {
  const Ids prompt = random_tokens(kContext - 4);
  int passes = 0;
  const Generation cancelled = run(prompt, {.cancelled = [&] { return passes++ == 1; }});
  EXPECT_EQ(cancelled.reason, StopReason::Cancelled);
  EXPECT_TRUE(cancelled.tokens.empty());
  const Generation answer = run(prompt, {});
  EXPECT_EQ(answer.reused_tokens, 512);
  EXPECT_EQ(answer.reason, StopReason::ContextFull);
  EXPECT_EQ(answer.tokens.size(), 4);
}

TEST_F(Generate, RefusesWhatCannotBeAnswered) {
  EXPECT_TRUE(refuses([&] { run({}, {}); }, "empty"));
  EXPECT_TRUE(refuses([&] { run(random_tokens(kContext), {}); }, "600 tokens"));
  EXPECT_TRUE(refuses([&] { run({1}, {.max_tokens = -1}); }, "limit"));
  metadata = byte_metadata(150);
  EXPECT_TRUE(refuses([&] { run({1}, {}); }, "150 tokens, but the model's has 200"));
}

/// The model fetches only the likeliest logits from its device, unless penalties may reach past
/// them.
TEST_F(Generate, PenaltiesActAsOnAllTheLogits) {
  const Ids prompt = random_tokens(150);
  for (const SamplingOptions& options :
       {SamplingOptions{.temperature = 0, .repetition_penalty = 1.3F},
        {.top_k = 5, .presence_penalty = 9},
        {.top_k = 3, .repetition_penalty = 50},
        {.top_k = 3, .frequency_penalty = -1}}) {
    Sampler on_all(options);
    Ids expected = prompt;
    sequence.truncate(0);
    for (size_t fed = 0; expected.size() < prompt.size() + 130;) {
      const auto logits = model.logits({{{&sequence, std::span(expected).subspan(fed)}}});
      fed = expected.size();
      expected.push_back(on_all.sample(logits, {expected, std::ssize(prompt)}));
    }
    sampler = Sampler(options);
    sequence.truncate(0);
    EXPECT_EQ(run(prompt, {.max_tokens = 130}).tokens, Ids(expected.begin() + 150, expected.end()));
  }
}

}  // namespace
}  // namespace packdot
