// Models with DeltaNet layers, whose state goes back through snapshots. tests/python holds their
// logits to transformers.
#include <gtest/gtest.h>

#include <random>

#include "families/tensor_table.h"
#include "models/logits.h"
#include "packdot/interrupt.h"
#include "packdot/quantize.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

PACKDOT_DEVICE_SUITE(RecurrentModel);

float bound_for(const KvOptions& kv) {
  // A code that rounding tips to its neighbour moves the logits of a compressed cache further.
  return kv.keys.mode == PageMode::Affine ? 10 * kFloatBound : kFloatBound;
}

TEST_P(RecurrentModel, AnyChunkingGivesTheSameLogits) {
  const std::vector<Token> tokens = random_tokens(150);
  LanguageModel reference(hybrid(), Device::open("reference"));
  const Logits expected = run_alone(reference, tokens);
  // CUDA rounds three things to f16: weights, activations and the operands of chunks. What the
  // first does to this model is the measure of each.
  LanguageModel rounded(quantize(hybrid(), "f16"), Device::open("reference"));
  const float rounding = distance(run_alone(rounded, tokens), expected);
  const float bound = GetParam().name.starts_with("cuda") ? 3 * rounding : kFloatBound;
  LanguageModel model(hybrid(), device(), {.sequences = 3, .batch_tokens = 100});
  EXPECT_LT(distance(run_alone(model, tokens), expected), bound);

  std::array sequences = {model.new_sequence(), model.new_sequence(), model.new_sequence()};
  for (const auto& counts : {std::array{1, 63, 2}, {1, 1, 70}, {1, 17, 0}, {90, 1, 1}, {1, 1, 1}}) {
    std::vector<ModelInput> inputs;
    Logits wanted;
    for (size_t s = 0; s < sequences.size(); ++s) {
      const size_t done = sequences[s].tokens().size();
      inputs.push_back({&sequences[s], Tokens(tokens).subspan(done, counts[s]), Predict::All});
      std::ranges::copy(rows(expected, done, counts[s]), std::back_inserter(wanted));
    }
    EXPECT_LT(distance(model.logits(inputs), wanted), bound) << counts[0];
  }
}

TEST_P(RecurrentModel, CutsAndForksKeepItsResults) {
  const std::vector<Token> tokens = random_tokens(280);
  for (const KvOptions& kv : {KvOptions(), kv_preset("affine8")}) {
    LanguageModel model(hybrid(), device(), {.sequences = 2, .batch_tokens = 96, .kv = kv});
    const Logits expected = run_alone(model, tokens);
    const auto expect_next = [&](Sequence& sequence, int64_t cached) {
      const size_t at = sequence.tokens().size();
      EXPECT_EQ(sequence.cached_tokens(), cached) << at;
      EXPECT_LT(distance(run(model, sequence, Tokens(tokens).subspan(at, 1)), rows(expected, at)),
                bound_for(kv))
          << at;
    };
    Sequence sequence = model.new_sequence();
    run(model, sequence, Tokens(tokens).first(278), Predict::None);
    Sequence fork = model.fork(sequence);
    expect_next(sequence, 278);
    for (const auto& [kept, cached] : {std::pair(270, 256), {256, 256}, {191, 128}, {3, 0}}) {
      sequence.truncate(kept);
      expect_next(sequence, cached);
    }
    expect_next(fork, 256);
  }
}

TEST_P(RecurrentModel, WideHeadsTakeAShortlistOrAnIndex) {
  const std::vector<Token> tokens = random_tokens(530);
  const auto logits = [&](const KvOptions& kv) {
    LanguageModel model(hybrid(16), device(), {.context = 640, .kv = kv});
    return run_alone(model, tokens);
  };
  const Logits dense = logits({});
  // Either keeps 384 tokens.
  for (const KvOptions& kv : {KvOptions{.sparse = 1}, KvOptions{.shortlist = {3, 64, 64}}}) {
    const Logits found = logits(kv);
    EXPECT_LT(distance(rows(found, 0, 384), rows(dense, 0, 384)), kFloatBound);
    EXPECT_GT(distance(rows(found, 529), rows(dense, 529)), 3 * kFloatBound);
  }
}

TEST(Snapshots, RandomUseAtAnyBudgetGivesTheLogitsOfAFreshRun) {
  const Device cpu = Device::open("cpu");
  LanguageModel fresh(hybrid(), cpu);
  // A state takes 0.27 MiB.
  for (const int memory : {0, 1, 1024}) {
    LanguageModel model(
        hybrid(), cpu,
        {.context = 400, .sequences = 3, .batch_tokens = 80, .snapshot_memory = memory});
    std::array<std::optional<Sequence>, 3> sequences = {model.new_sequence(), model.new_sequence(),
                                                        model.new_sequence()};
    std::mt19937_64 random(memory);
    for (int turn = 0; turn < 25; ++turn) {
      const size_t own = random() % 3;
      if (random() % 3 == 0) {
        sequences[own].reset();
        sequences[own] = model.fork(*sequences[(own + 1) % 3]);
      }
      const std::vector<Token> more = random_tokens(static_cast<int>(1 + random() % 90), random());
      std::vector<ModelInput> inputs;
      for (std::optional<Sequence>& sequence : sequences) {
        if (random() % 3 == 0 || sequence->tokens().size() > 300)
          sequence->truncate(static_cast<int64_t>(random() % 300));
        inputs.push_back({&*sequence, Tokens(more).first(random() % 2 == 0 ? 1 : more.size())});
      }
      const Logits found = model.logits(inputs);
      EXPECT_LT(
          distance(rows(found, own), run_alone(fresh, sequences[own]->tokens(), Predict::Last)),
          kFloatBound)
          << memory << " " << turn;
      const size_t pages = 3 * 448 * model.kv_bytes_per_token();
      EXPECT_LE(model.kv_bytes_in_use(),
                pages + 3 * model.state_bytes() + (size_t{1} << 20) * memory);
    }
    sequences = {};
    EXPECT_EQ(model.kv_bytes_in_use(), 0);
  }
}

TEST(Snapshots, AChatThatRewritesEachAnswerComputesAboutItsNewTokens) {
  for (const int question : {5, 40, 200}) {
    // There is room for three snapshots, and each answer passes more than that.
    LanguageModel model(hybrid(), Device::open("cpu", {.threads = 1}), {.snapshot_memory = 1});
    Sequence sequence = model.new_sequence();
    std::vector<Token> history;
    for (int turn = 0; turn < 10; ++turn) {
      const int64_t known = std::ssize(history);
      std::ranges::copy(random_tokens(question + turn, turn), std::back_inserter(history));
      sequence.truncate(known);
      EXPECT_LT(known - sequence.cached_tokens(), 80) << question << " " << turn;
      std::vector<Token> prompt(history.begin() + known, history.end());
      prompt.insert(prompt.end(),
                    {1, 2, 3, 4});  // they open the reasoning, and are dropped with it
      run(model, sequence, prompt, Predict::None);
      for (const Token token : random_tokens(260)) run(model, sequence, {&token, 1}, Predict::None);
    }
  }
}

TEST(Snapshots, AFailedBatchChangesNothing) {
  const std::vector<Token> tokens = random_tokens(200);
  LanguageModel model(hybrid(), Device::open("cpu"), {.batch_tokens = 50});
  const Logits expected = run_alone(model, tokens);
  Sequence sequence = model.new_sequence();
  run(model, sequence, Tokens(tokens).first(100), Predict::None);
  {
    // After two passes have changed the state.
    const InterruptScope scope([&] {
      if (sequence.cached_tokens() > 200) throw Error("interrupted");
    });
    EXPECT_TRUE(refuses([&] { run(model, sequence, random_tokens(150, 2)); }, "interrupted"));
  }
  EXPECT_EQ(sequence.tokens().size(), 100);
  EXPECT_LT(distance(run(model, sequence, Tokens(tokens).subspan(100)), rows(expected, 100, 100)),
            kFloatBound);
}

TEST(RecurrentLayers, RefuseWhatTheyCannotTake) {
  const Device cpu = Device::open("cpu");
  EXPECT_TRUE(refuses([&] { LanguageModel(hybrid(), cpu, {.kv = {.layers = {{2}}}}); },
                      "layer 2, which is recurrent"));
  EXPECT_TRUE(refuses([&] { LanguageModel(hybrid(), cpu, {.snapshot_memory = -1}); },
                      "at least 0, not -1"));
  EXPECT_TRUE(refuses([&] { model_spec(hybrid(24)); }, "a multiple of 16, not 24"));
  Checkpoint model = hybrid();
  set_tensor(model, "blk.2.ssm_a", {2}, {-1, 0.5F});
  EXPECT_TRUE(refuses([&] { LanguageModel(model, cpu); }, "blk.2.ssm_a must hold -exp(A_log)"));
  model.metadata.set("qwen35.full_attention_interval", 4U);
  EXPECT_TRUE(refuses([&] { model_spec(model); }, "without any attention layer"));
}

}  // namespace
}  // namespace packdot
