#include "packdot/language_model.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "models/logits.h"
#include "models/tiny_model.h"
#include "packdot/quantize.h"
#include "support/cases.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

// The logits have a deviation near 1. Rounding activations to int8 or bf16 adds up to 0.7% at each
// of the nine products on the way to them, which makes about 2%; the bound is six times that. A
// misplaced token moves logits by more than 1.
constexpr float kBound = 0.13F;

Logits reference_logits(const Checkpoint& checkpoint, Tokens tokens) {
  LanguageModel model(checkpoint, Device::open("reference"));
  return run_alone(model, tokens);
}

void set_format(Checkpoint& checkpoint, std::string_view name, Format format) {
  CheckpointTensor& tensor = *std::ranges::find(checkpoint.tensors, name, &CheckpointTensor::name);
  tensor.type = format_info(format).name;
  tensor.read = [packed = quantize(tensor.read(), format)] { return packed; };
}

class Decoder : public OnEveryDevice {
 protected:
  /// The reference does the same sums however a batch is cut.
  float bound() const { return GetParam().name == "reference" ? 0 : kBound; }

  const Checkpoint packed_ = quantize(TinyModel{"qwen2"}.checkpoint(), "q4_0");
};

INSTANTIATE_TEST_SUITE_P(, Decoder, testing::ValuesIn(list_devices()), device_name);

TEST_P(Decoder, SamplesAsFromAllLogits) {
  LanguageModel model(packed_, device());
  Sequence sequence = model.new_sequence();
  const std::vector<Token> tokens = random_tokens(30);
  const ModelInput input = {&sequence, tokens, Predict::All};
  const std::vector<float> logits = model.logits({&input, 1});
  for (const int top_k : {0, 1, 2, 40, kVocabulary, 5000}) {
    const SamplingOptions options = {.temperature = 2, .top_k = top_k, .seed = 7};
    Sampler on_host(options);
    std::vector<Token> expected(tokens.size());
    for (size_t i = 0; i < tokens.size(); ++i) {
      expected[i] = on_host.sample(std::span(logits).subspan(i * kVocabulary, kVocabulary));
    }
    Sampler sampler(options);
    sequence.truncate(0);
    EXPECT_EQ(model.sample({&input, 1}, sampler), expected) << "top-k " << top_k;
  }
}

TEST_P(Decoder, MatchesTheReference) {
  Checkpoint unfused = TinyModel{}.checkpoint();
  set_format(unfused, "blk.0.ffn_gate.weight", Format::Q5_K);
  set_format(unfused, "blk.1.attn_k.weight", Format::BF16);
  const Checkpoint checkpoints[] = {
      TinyModel{"qwen3"}.checkpoint(), quantize(TinyModel{"llama", true}.checkpoint(), "bf16"),
      quantize(TinyModel{"qwen2"}.checkpoint(), "q4_k_m"),
      quantize(TinyModel{"qwen3", true}.checkpoint(), "q1_0", {.pure = true, .force = true}),
      unfused};
  const std::vector<Token> tokens = random_tokens(70);
  for (const Checkpoint& checkpoint : checkpoints) {
    SCOPED_TRACE(&checkpoint - checkpoints);
    const Logits expected = reference_logits(checkpoint, tokens);
    LanguageModel model(checkpoint, device());
    Sequence sequence = model.new_sequence();
    EXPECT_LE(distance(run(model, sequence, Tokens(tokens).first(69)), rows(expected, 0, 69)),
              bound());
    EXPECT_LE(distance(run(model, sequence, Tokens(tokens).last(1)), rows(expected, 69)), bound());
  }
}

TEST_P(Decoder, AnyChunkingGivesTheSameLogits) {
  const std::vector<Token> tokens = random_tokens(140);
  const Logits expected = reference_logits(packed_, tokens);
  ASSERT_GT(distance(rows(expected, 138), rows(expected, 139)), 1);
  for (const int batch_tokens : {1, 7, 64, 512}) {
    SCOPED_TRACE(batch_tokens);
    LanguageModel model(packed_, device(), {.batch_tokens = batch_tokens});
    Sequence sequence = model.new_sequence();
    const auto next = [&](size_t count, Predict predict) {
      return run(model, sequence, Tokens(tokens).subspan(sequence.tokens().size(), count), predict);
    };
    EXPECT_TRUE(next(30, Predict::None).empty());
    EXPECT_LE(distance(next(33, Predict::Last), rows(expected, 62)), bound());
    for (int i = 63; i < 66; ++i) {
      EXPECT_LE(distance(next(1, Predict::Last), rows(expected, i)), bound());
    }
    EXPECT_TRUE(next(0, Predict::All).empty());
    EXPECT_LE(distance(next(74, Predict::All), rows(expected, 66, 74)), bound());
    EXPECT_TRUE(std::ranges::equal(sequence.tokens(), tokens));
  }
}

TEST_P(Decoder, SequencesShareABatch) {
  constexpr int kLengths[][3] = {{65, 1, 1}, {3, 1, 20}, {1, 70, 1}, {20, 1, 0}, {0, 2, 1}};
  constexpr Predict kPredicts[] = {Predict::Last, Predict::All, Predict::Last, Predict::None};
  std::vector<std::vector<Token>> texts;
  std::vector<Logits> alone;
  for (const auto& lengths : kLengths) {
    texts.push_back(random_tokens(lengths[0] + lengths[1] + lengths[2], texts.size()));
    alone.push_back(reference_logits(packed_, texts.back()));
  }
  for (const int batch_tokens : {3, 40, 512}) {
    LanguageModel model(packed_, device(), {.sequences = 5, .batch_tokens = batch_tokens});
    std::vector<Sequence> sequences;
    for (int s = 0; s < 5; ++s) sequences.push_back(model.new_sequence());
    for (int step = 0; step < 3; ++step) {
      std::vector<ModelInput> inputs;
      Logits expected;
      for (int s = 0; s < 5; ++s) {
        const size_t count = kLengths[s][step];
        if (count == 0) continue;
        const size_t start = sequences[s].tokens().size();
        const Predict predict = kPredicts[(s + step) % 4];
        inputs.push_back({&sequences[s], Tokens(texts[s]).subspan(start, count), predict});
        const size_t wanted = predict == Predict::All ? count : predict == Predict::Last ? 1 : 0;
        const auto own = rows(alone[s], start + count - wanted, wanted);
        expected.insert(expected.end(), own.begin(), own.end());
      }
      EXPECT_LE(distance(model.logits(inputs), expected), bound()) << batch_tokens << " " << step;
    }
  }
}

TEST_P(Decoder, RandomChunksAloneOrInABatchGiveTheSameLogits) {
  constexpr Predict kPredicts[] = {Predict::None, Predict::Last, Predict::All};
  const std::vector texts = {random_tokens(150, 1), random_tokens(150, 2)};
  const std::vector whole = {reference_logits(packed_, texts[0]),
                             reference_logits(packed_, texts[1])};
  for_cases(6, [&](Draw& draw) {
    const int count = draw.between(1, 4);
    LanguageModel model(packed_, device(), {.sequences = count, .batch_tokens = draw.size(200)});
    std::vector<Sequence> sequences;
    for (int s = 0; s < count; ++s) sequences.push_back(model.new_sequence());
    for (int step = 0; step < 8; ++step) {
      std::vector<ModelInput> inputs;
      Logits expected;
      for (int s = 0; s < count; ++s) {
        if (draw.one_in(6)) sequences[s].truncate(draw.size(150) - 1);
        const int start = std::ssize(sequences[s].tokens());
        if (start == 150 || draw.one_in(4)) continue;
        const int size = draw.size(150 - start);
        const Predict predict = draw.among(kPredicts);
        inputs.push_back({&sequences[s], Tokens(texts[s % 2]).subspan(start, size), predict});
        const int wanted = predict == Predict::All ? size : predict == Predict::Last ? 1 : 0;
        const auto own = rows(whole[s % 2], start + size - wanted, wanted);
        expected.insert(expected.end(), own.begin(), own.end());
      }
      ASSERT_LE(distance(model.logits(inputs), expected), bound()) << "step " << step;
    }
  });
}

TEST_P(Decoder, GreedyPicksTheLargestLogit) {
  LanguageModel model(packed_, device(), {.batch_tokens = 16});
  const std::vector<Token> tokens = random_tokens(37);
  const Logits logits = run_alone(model, tokens);
  std::vector<Token> expected;
  for (size_t i = 0; i < tokens.size(); ++i) {
    const auto row = rows(logits, i);
    expected.push_back(static_cast<Token>(std::ranges::max_element(row) - row.begin()));
  }
  Sequence sequence = model.new_sequence();
  EXPECT_EQ(model.greedy({{{&sequence, tokens, Predict::All}}}), expected);
}

TEST_P(Decoder, ReusedPagesLeaveNoTrace) {
  LanguageModel model(packed_, device(), {.context = 70, .sequences = 2});
  const std::vector<Token> tokens = random_tokens(70);
  const Tokens start = Tokens(tokens).first(50);
  const Tokens rest = Tokens(tokens).last(20);
  Logits first;
  for (int round = 0; round < 3; ++round) {
    Sequence other = model.new_sequence();
    Sequence sequence = model.new_sequence();
    run(model, other, random_tokens(30 * round + 5, round), Predict::None);
    run(model, sequence, start, Predict::None);
    if (round > 0) run(model, sequence, random_tokens(20, round + 9), Predict::None);
    sequence.truncate(50);
    const Logits logits = run(model, sequence, rest);
    if (round == 0) first = logits;
    EXPECT_EQ(distance(logits, first), 0) << round;
  }
}

TEST_P(Decoder, LogitsThatAreNotFiniteAreAnError) {
  Checkpoint checkpoint = TinyModel{}.checkpoint();
  set_tensor(checkpoint, "blk.1.ffn_norm.weight", {256}, std::vector(256, 1e37F));
  LanguageModel model(checkpoint, device());
  Sequence sequence = model.new_sequence();
  const std::vector<Token> tokens = {1, 2};
  EXPECT_TRUE(refuses([&] { run(model, sequence, tokens); }, "the logits are not finite"));
  EXPECT_TRUE(refuses([&] { model.greedy({{{&sequence, tokens}}}); }, "the logits are not finite"));
  EXPECT_TRUE(sequence.tokens().empty());
}

TEST(LanguageModel, ReportsItsSizes) {
  const Device device = Device::open("reference");
  const LanguageModel untied(TinyModel{"qwen3"}.checkpoint(), device);
  const LanguageModel tied(TinyModel{"qwen3", true}.checkpoint(), device, {.context = 1000});
  EXPECT_EQ(untied.config().head_size, 128);
  EXPECT_EQ(untied.config().vocabulary, kVocabulary);
  EXPECT_EQ(untied.context(), 320);
  EXPECT_EQ(tied.context(), 1000);
  EXPECT_EQ(untied.kv_bytes_per_token(), 2 * 2 * 2 * 128 * 2);
  EXPECT_EQ(untied.weight_bytes() - tied.weight_bytes(), kVocabulary * 256 * 4);
}

TEST(LanguageModel, ARefusedBatchChangesNothing) {
  const Checkpoint checkpoint = TinyModel{}.checkpoint();
  const Device device = Device::open("reference");
  LanguageModel model(checkpoint, device, {.context = 4, .sequences = 2});
  LanguageModel other(checkpoint, device);
  Sequence good = model.new_sequence();
  Sequence bad = model.new_sequence();
  Sequence foreign = other.new_sequence();
  EXPECT_TRUE(refuses([&] { model.new_sequence(); }, "all 2 of the model's sequences are in use"));

  const std::vector<Token> two = {5, 6};
  const auto refused = [&](Sequence* sequence, const std::vector<Token>& tokens,
                           std::string_view cause) {
    return refuses([&] { model.logits({{{&good, two}, {sequence, tokens}}}); }, cause);
  };
  EXPECT_TRUE(refused(&bad, {1, 200}, "token 200 is outside the vocabulary of 200"));
  EXPECT_TRUE(refused(&bad, {-1}, "token -1 is outside"));
  EXPECT_TRUE(refused(&bad, {1, 2, 3, 4, 5}, "5 tokens do not fit in the context of 4"));
  EXPECT_TRUE(refused(&bad, {}, "no token to predict from"));
  EXPECT_TRUE(refused(&good, {1}, "appears twice"));
  EXPECT_TRUE(refused(&foreign, {1}, "another model"));
  EXPECT_TRUE(refused(nullptr, {1}, "has no sequence"));
  EXPECT_TRUE(refuses([&] { good.truncate(-1); }, "cannot be cut to -1"));
  EXPECT_EQ(run(model, good, two), reference_logits(checkpoint, two));
}

TEST(LanguageModel, ASequenceMayRepeatItselfAndOutliveItsModel) {
  std::optional<LanguageModel> model(std::in_place, TinyModel{}.checkpoint(),
                                     Device::open("reference"));
  Sequence sequence = model->new_sequence();
  run(*model, sequence, std::vector<Token>{5, 6});
  run(*model, sequence, sequence.tokens());
  model.reset();
  sequence.truncate(3);
  EXPECT_TRUE(std::ranges::equal(sequence.tokens(), std::vector{5, 6, 5}));
}

/// Holds if a model is refused after `change`, before any matrix is read.
template <class Change>
testing::AssertionResult refused_after(Change change, std::string_view cause,
                                       const ModelOptions& options = {}) {
  Checkpoint checkpoint = TinyModel{"qwen2"}.checkpoint();
  for (CheckpointTensor& tensor : checkpoint.tensors) {
    if (tensor.shape.size() == 2) tensor.read = []() -> PackedMatrix { throw Error("was read"); };
  }
  change(checkpoint);
  return refuses([&] { LanguageModel(checkpoint, Device::open("reference"), options); }, cause);
}

TEST(LanguageModel, RefusesSettingsByName) {
  const auto set = [](const char* key, Metadata::Value value) {
    return [=](Checkpoint& checkpoint) { checkpoint.metadata.set(key, value); };
  };
  using std::string;
  EXPECT_TRUE(refused_after(set("general.architecture", string("gemma")), "architecture gemma"));
  EXPECT_TRUE(refused_after(set("general.architecture", string("llama")), "no llama.block_count"));
  EXPECT_TRUE(
      refused_after(set("qwen2.block_count", 1U << 31), "must be 1 to 1024, not 2147483648"));
  EXPECT_TRUE(refused_after(set("qwen2.attention.head_count_kv", 3U), "of its 3 KV heads"));
  EXPECT_TRUE(refused_after(set("qwen2.attention.key_length", 640U), "must be 1 to 576, not 640"));
  EXPECT_TRUE(refused_after(set("qwen2.attention.value_length", 32U), "value_length is 32"));
  EXPECT_TRUE(refused_after(set("qwen2.attention.layer_norm_rms_epsilon", NAN), "must be finite"));
  EXPECT_TRUE(refused_after(set("qwen2.rope.dimension_count", 32U), "but only 64 is supported"));
  EXPECT_TRUE(refused_after(set("qwen2.rope.scaling.type", string("longrope")), "'longrope'"));
  EXPECT_TRUE(refused_after(set("qwen2.expert_count", 8U), "expert_count is 8"));
  EXPECT_TRUE(refused_after(set("tokenizer.ggml.tokens", std::vector<string>(201)), "201 tokens"));
  EXPECT_TRUE(refused_after([](Checkpoint&) {}, "the context must be 1 to", {.context = -1}));
  EXPECT_TRUE(refused_after([](Checkpoint&) {}, "sequences must be 1 to", {.sequences = 0}));
}

TEST(LanguageModel, RefusesTensorsByName) {
  const auto erase = [](const char* name) {
    return [=](Checkpoint& checkpoint) {
      std::erase_if(checkpoint.tensors, [&](const auto& tensor) { return tensor.name == name; });
    };
  };
  const auto put = [](const char* name, int64_t size, float value = 1) {
    return [=](Checkpoint& checkpoint) {
      set_tensor(checkpoint, name, {size}, std::vector(size, value));
    };
  };
  EXPECT_TRUE(refused_after(erase("blk.1.ffn_up.weight"), "no tensor blk.1.ffn_up.weight"));
  EXPECT_TRUE(refused_after(erase("blk.1.attn_k.bias"), "no tensor blk.1.attn_k.bias"));
  EXPECT_TRUE(refused_after(erase("token_embd.weight"), "no tensor token_embd.weight"));
  EXPECT_TRUE(
      refused_after(put("output.weight", 256), "output.weight must be [200, 256], not [256]"));
  EXPECT_TRUE(
      refused_after(put("output_norm.weight", 256, NAN), "output_norm.weight holds a value"));
  EXPECT_TRUE(
      refused_after(put("blk.0.attn_q_norm.weight", 64), "attn_q_norm.weight has no place"));
  EXPECT_TRUE(refused_after(put("blk.2.attn_norm.weight", 256), "in a qwen2 model of 2 layers"));
  EXPECT_TRUE(refused_after(put("blk.0.ffn_up.scale", 1), "was read"));
}

}  // namespace
}  // namespace packdot
