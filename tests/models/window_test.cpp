// Models whose layers have a sliding window. tests/python holds their logits to transformers.
#include <gtest/gtest.h>

#include "models/logits.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

PACKDOT_DEVICE_SUITE(WindowedModel);

/// Of one layer.
constexpr size_t kExactPageBytes = size_t{64} * 2 * 2 * 64 * 2;

TEST_P(WindowedModel, SeesOnlyWhatItsWindowsReach) {
  LanguageModel model(windowed(), device());
  std::vector<Token> tokens = random_tokens(2 * kSlidingWindow);
  const Logits before = run_alone(model, tokens);
  tokens[0] = (tokens[0] + 1) % kVocabulary;
  const Logits after = run_alone(model, tokens);
  // Each of the two layers carries the first token 69 places on.
  EXPECT_GT(distance(rows(before, 138), rows(after, 138)), 0);
  EXPECT_EQ(distance(rows(before, 139), rows(after, 139)), 0);
}

TEST_P(WindowedModel, FreesThePagesThatItHasLeft) {
  const std::vector<Token> tokens = random_tokens(520);
  for (const bool mixed : {false, true}) {
    const Checkpoint checkpoint = windowed({true, !mixed});
    LanguageModel whole(checkpoint, device(), {.batch_tokens = 1024});
    const Logits expected = run_alone(whole, tokens);
    LanguageModel model(checkpoint, device(), {.sequences = 2, .batch_tokens = 100});
    Sequence first = model.new_sequence();
    Sequence second = model.new_sequence();
    const Tokens prompt = Tokens(tokens).first(508);
    model.logits({{{&first, prompt, Predict::None}, {&second, prompt, Predict::None}}});
    for (size_t i = prompt.size(); i < tokens.size(); ++i) {
      const Logits step = run(model, first, Tokens(tokens).subspan(i, 1));
      EXPECT_LT(distance(step, rows(expected, i)), kFloatBound) << i;
    }
    // The window's two pages, the spare one and the one being filled; or all 9 and 8.
    EXPECT_EQ(model.kv_bytes_in_use(), (mixed ? 2 * 4 + 9 + 8 : 4 * 4) * kExactPageBytes);
  }
}

TEST_P(WindowedModel, CutsAndForksKeepItsResults) {
  const std::vector<Token> tokens = random_tokens(400);
  for (const KvOptions& kv : {KvOptions(), kv_preset("affine4")}) {
    const Checkpoint checkpoint = windowed({true, false});
    LanguageModel whole(checkpoint, device(), {.kv = kv});
    const Logits expected = run_alone(whole, tokens);
    LanguageModel model(checkpoint, device(), {.sequences = 2, .batch_tokens = 128, .kv = kv});
    // A code that rounding tips to its neighbour moves the logits of a compressed cache further.
    const float bound = kv.keys.mode == PageMode::Affine ? 10 * kFloatBound : kFloatBound;
    Sequence sequence = model.new_sequence();
    run(model, sequence, Tokens(tokens).first(399), Predict::None);
    {
      Sequence fork = model.fork(sequence);
      EXPECT_LT(distance(run(model, fork, Tokens(tokens).last(1)), rows(expected, 399)), bound);
    }
    for (const size_t kept : {390, 340, 200, 3}) {
      sequence.truncate(static_cast<int64_t>(kept));
      EXPECT_EQ(model.kv_bytes_in_use() == 0, kept == 200 || (kept == 3 && bound > kFloatBound))
          << kept;
      EXPECT_LT(
          distance(run(model, sequence, Tokens(tokens).subspan(kept, 1)), rows(expected, kept)),
          bound)
          << kept;
    }
  }
}

TEST(Windows, CompressedPagesAreFreedToo) {
  LanguageModel model(windowed(), Device::open("cpu"),
                      {.batch_tokens = 64, .kv = kv_preset("int8")});
  Sequence sequence = model.new_sequence();
  run(model, sequence, random_tokens(320), Predict::None);
  const size_t early = model.kv_bytes_in_use();
  run(model, sequence, random_tokens(704), Predict::None);
  EXPECT_EQ(model.kv_bytes_in_use(), early);
  EXPECT_EQ(model.kv_bytes_per_token(), early / 1024);
}

TEST(Windows, AFileMustSayWhichLayersHaveOne) {
  Checkpoint model = windowed({true});
  EXPECT_TRUE(refuses([&] { model_spec(model); }, "a flag for each of the 2 layers"));
  model.metadata.set("llama.attention.sliding_window_pattern", 2U);
  EXPECT_TRUE(refuses([&] { model_spec(model); }, "does not say which layers have the window"));
}

}  // namespace
}  // namespace packdot
