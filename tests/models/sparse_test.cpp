// A language model that attends to the blocks that its index picks.
#include <gtest/gtest.h>

#include "models/logits.h"
#include "runtime/page_pool.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

constexpr int kTokens = 3 * kBlockTokens + 90;

class Sparse : public OnEveryDevice {
 protected:
  LanguageModel model_with(std::string_view preset, int sparse, int batch_tokens = 512) const {
    KvOptions kv = kv_preset(preset);
    kv.sparse = sparse;
    return {checkpoint_,
            device(),
            {.context = 1024, .sequences = 2, .batch_tokens = batch_tokens, .kv = kv}};
  }
  Logits logits_with(std::string_view preset, int sparse, int batch_tokens = 512) const {
    LanguageModel model = model_with(preset, sparse, batch_tokens);
    return run_alone(model, tokens_);
  }
  float bound() const { return GetParam().name == "reference" ? 0 : kFloatBound; }

  Checkpoint checkpoint_ = TinyModel{"qwen2"}.checkpoint();
  const std::vector<Token> tokens_ = random_tokens(kTokens);
};

INSTANTIATE_TEST_SUITE_P(, Sparse, testing::ValuesIn(list_devices()), device_name);

TEST_P(Sparse, EqualsDenseAttentionUntilItLeavesABlockOut) {
  for (const auto& [architecture, preset] : {std::pair("qwen3", "f16"), {"qwen2", "compact"}}) {
    checkpoint_ = TinyModel{architecture}.checkpoint();
    const Logits dense = logits_with(preset, 0);
    EXPECT_LE(distance(logits_with(preset, 2), dense), bound());
    const Logits logits = logits_with(preset, 1);
    EXPECT_LE(distance(rows(logits, 0, 384), rows(dense, 0, 384)), bound());
    EXPECT_GT(distance(rows(logits, 384), rows(dense, 384)), 2 * kFloatBound);
  }
  EXPECT_EQ(logits_with("f16", INT32_MAX), logits_with("f16", 0));
}

TEST_P(Sparse, PicksTheBlockThatHoldsTheAttention) {
  // Every query is the same, and the keys of one token match it, in a channel that hardly turns.
  constexpr int kWidth = 256, kChannel = 31, kMarked = 7;
  checkpoint_.metadata.set("qwen2.rope.freq_base", 1e6F);
  std::vector<float> embedding(TinyModel::kVocabulary * kWidth), query(kWidth), key(128 * kWidth);
  for (int token = 0; token < TinyModel::kVocabulary; ++token)
    embedding[token * kWidth + token] = 100;
  for (int head = 0; head < 4; ++head) query[head * 64 + kChannel] = 20;
  for (int head = 0; head < 2; ++head) key[(head * 64 + kChannel) * kWidth + kMarked] = 1;
  set_tensor(checkpoint_, "token_embd.weight", {TinyModel::kVocabulary, kWidth}, embedding);
  for (const std::string block : {"blk.0.", "blk.1."}) {
    set_tensor(checkpoint_, block + "attn_q.weight", {kWidth, kWidth},
               std::vector<float>(kWidth * kWidth));
    set_tensor(checkpoint_, block + "attn_q.bias", {kWidth}, query);
    set_tensor(checkpoint_, block + "attn_k.weight", {128, kWidth}, key);
  }
  for (const int position : {200, 300}) {
    std::vector<Token> tokens = tokens_;
    std::ranges::replace(tokens, kMarked, 0);
    tokens[position] = kMarked;
    LanguageModel dense = model_with("f16", 0);
    LanguageModel sparse = model_with("f16", 1);
    EXPECT_LE(
        distance(run_alone(sparse, tokens, Predict::Last), run_alone(dense, tokens, Predict::Last)),
        kFloatBound);
  }
}

TEST_P(Sparse, APromptReadsWhatDecodingWouldRead) {
  if (GetParam().name.starts_with("cuda")) {
    // Attention in f16 rounds differently for each cut, which tips codes of the next layer's index.
    set_tensor(checkpoint_, "blk.1.attn_output.weight", {256, 256}, std::vector<float>(256 * 256));
  }
  const Logits expected = logits_with("compact", 1);
  EXPECT_GT(distance(logits_with("compact", 0), expected), 2 * kFloatBound);
  for (const int batch_tokens : {1, 50}) {
    EXPECT_LE(distance(logits_with("compact", 1, batch_tokens), expected), bound()) << batch_tokens;
  }
}

TEST_P(Sparse, ForksShareWholeBlocksOfTheIndex) {
  for (const char* preset : {"f16", "compact"}) {
    const Logits expected = logits_with(preset, 1);
    LanguageModel model = model_with(preset, 1);
    {
      Sequence parent = model.new_sequence();
      run(model, parent, Tokens(tokens_).first(340), Predict::None);
      const size_t bytes = model.kv_bytes_in_use();
      Sequence child = model.fork(parent);
      EXPECT_EQ(model.kv_bytes_in_use(), bytes);
      // At the end of a page, but inside a block that the child reads.
      parent.truncate(192);
      const Logits logits = model.logits({{{&parent, random_tokens(200, 2), Predict::None},
                                           {&child, Tokens(tokens_).subspan(340), Predict::All}}});
      EXPECT_LE(distance(logits, rows(expected, 340, kTokens - 340)), bound());
    }
    EXPECT_EQ(model.kv_bytes_in_use(), 0);
  }
}

TEST(SparseOptions, AreCheckedAndCounted) {
  const Checkpoint checkpoint = TinyModel{}.checkpoint();
  const Device device = Device::open("cpu");
  const auto bytes = [&](const KvOptions& kv) {
    return LanguageModel(checkpoint, device, {.context = 1024, .kv = kv}).kv_bytes_per_token();
  };
  // Two layers of two KV heads.
  EXPECT_EQ(bytes({.sparse = 1}) - bytes({}), 4 * 72);
  EXPECT_TRUE(refuses([&] { bytes({.sparse = -1}); }, "must be at least 0, not -1"));
  EXPECT_TRUE(refuses([&] { bytes({.shortlist = {1}, .sparse = 1}); }, "sparse and shortlisted"));
  EXPECT_NO_THROW(check_kv_options({.sparse = 1}, {1, 1, 256, 1}, device));
  EXPECT_TRUE(refuses(
      [&] {
        check_kv_options({.sparse = 1}, {1, 1, 258, 1}, device);
      },
      "takes heads of up to 256, not 258"));
  EXPECT_TRUE(refuses(
      [&] {
        check_kv_options({.sparse = 1}, {1, 1, 129, 1}, device);
      },
      "k has 129 columns"));
}

}  // namespace
}  // namespace packdot
