// A language model on compressed, shortlisted and shared pages.
#include <gtest/gtest.h>

#include <numeric>

#include "models/logits.h"
#include "support/devices.h"
#include "support/refusal.h"
#include "support/warnings.h"

namespace packdot {
namespace {

KvOptions options_of(std::string_view preset, int window = 0, int sink = 0) {
  KvOptions options = kv_preset(preset);
  options.window = window;
  options.sink = sink;
  return options;
}

KvOptions shortlisted(std::string_view preset, int pages) {
  KvOptions options = kv_preset(preset);
  options.shortlist = {pages, 1, 0};
  return options;
}

double deviation(std::span<const float> a, std::span<const float> b) {
  const auto square = [](double x, double y) { return (x - y) * (x - y); };
  const double sum = std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus(), square);
  return std::sqrt(sum / static_cast<double>(a.size()));
}

class KvCache : public OnEveryDevice {
 protected:
  LanguageModel model_with(const KvOptions& kv, int batch_tokens = 512) const {
    return {checkpoint_, device(), {.sequences = 2, .batch_tokens = batch_tokens, .kv = kv}};
  }
  Logits logits_with(const KvOptions& kv) const {
    LanguageModel model = model_with(kv);
    return run_alone(model, tokens_);
  }
  /// The reference does the same sums however a batch is cut.
  float bound() const { return GetParam().name == "reference" ? 0 : kFloatBound; }

  Checkpoint checkpoint_ = TinyModel{"qwen2"}.checkpoint();
  const std::vector<Token> tokens_ = random_tokens(270);
};

INSTANTIATE_TEST_SUITE_P(, KvCache, testing::ValuesIn(list_devices()), device_name);

TEST_P(KvCache, APromptReadsWhatDecodingWouldRead) {
  for (KvOptions kv : {options_of("affine2", 64, 1), shortlisted("turbo3", 1)}) {
    // A GPU's attention rounds differently for each cut, which tips codes of the next layer.
    if (GetParam().name.starts_with("cuda") || device().uses_handles()) kv.layers = {{1}};
    const Logits expected = logits_with(kv);
    KvOptions wider = kv;
    wider.window += 64;
    EXPECT_GT(distance(logits_with(wider), expected), 2 * kFloatBound);
    for (const int batch_tokens : {1, 50}) {
      LanguageModel model = model_with(kv, batch_tokens);
      EXPECT_LE(distance(run_alone(model, tokens_), expected), bound()) << batch_tokens;
    }
  }
}

/// Steps get a wider page table, and may get another kernel, from 4,097 tokens on.
TEST_P(KvCache, StepsGoOnPastTheNarrowestTable) {
  const std::vector<Token> tokens = random_tokens(4098);
  for (const char* preset : {"f16", "affine8"}) {
    LanguageModel model(checkpoint_, device(), {.context = 20000, .kv = options_of(preset, 64)});
    Sequence sequence = model.new_sequence();
    run(model, sequence, Tokens(tokens).first(4094), Predict::None);
    const Logits expected = run(model, sequence, Tokens(tokens).last(4));
    sequence.truncate(4094);
    for (size_t i = 0; i < 4; ++i) {
      const Logits step = run(model, sequence, Tokens(tokens).subspan(4094 + i, 1));
      EXPECT_LE(distance(step, rows(expected, i)), kFloatBound) << preset << " " << i;
    }
  }
}

TEST_P(KvCache, LossStartsWhereTheExactPagesEnd) {
  const Logits exact = logits_with({});
  for (const auto& [window, sink, first] : {std::tuple(0, 0, 64), {65, 0, 192}, {64, 100, 256}}) {
    const Logits logits = logits_with(options_of("affine2", window, sink));
    EXPECT_LE(distance(rows(logits, 0, first), rows(exact, 0, first)), bound());
    EXPECT_GT(distance(rows(logits, first), rows(exact, first)), 2 * kFloatBound);
  }
}

TEST_P(KvCache, MoreBitsAndExactLayersLoseLess) {
  const Logits exact = logits_with({});
  const auto loss = [&](const KvOptions& kv) { return deviation(logits_with(kv), exact); };
  KvOptions kv = kv_preset("affine3");
  const double three_bits = loss(kv);
  EXPECT_LT(loss(kv_preset("affine8")), three_bits / 16);
  kv.layers = {{0}};
  EXPECT_LT(loss(kv), 0.8 * three_bits);
  kv.layers = {{0}, {1}};
  EXPECT_EQ(loss(kv), 0);
}

/// With one head's values at zero, only the other's formats can show.
TEST_P(KvCache, EachKvHeadHasItsOwnFormats) {
  const PageFormat coarse = parse_page_format("affine2");
  const Checkpoint whole = checkpoint_;
  for (const int silent : {0, 1}) {
    checkpoint_ = whole;
    for (const char* name : {"blk.1.attn_v.weight", "blk.1.attn_v.bias"}) {
      const CheckpointTensor tensor = *checkpoint_.find(name);
      std::vector<float> values = dequantize(tensor.read());
      std::ranges::fill(std::span(values).subspan(silent * values.size() / 2, values.size() / 2),
                        0);
      set_tensor(checkpoint_, name, tensor.shape, values);
    }
    const Logits exact = logits_with({});
    const Logits lossy = logits_with({.layers = {{1, coarse, coarse}}});
    EXPECT_GT(distance(lossy, exact), 2 * kFloatBound);
    EXPECT_LE(distance(logits_with({.layers = {{1, coarse, coarse, silent}}}), exact), bound());
    LanguageModel stepwise =
        model_with({.layers = {{.layer = 1, .kv_head = silent}, {1, coarse, coarse}}}, 1);
    const Logits steps = run_alone(stepwise, tokens_);
    // Steps round otherwise, which tips a few codes.
    EXPECT_LT(deviation(steps, lossy), deviation(lossy, exact) / 4);
    EXPECT_LT(stepwise.kv_bytes_per_token(), model_with({}).kv_bytes_per_token());
  }
  EXPECT_TRUE(refuses(
      [&] {
        model_with({.layers = {{1, coarse, coarse, 2}}});
      },
      "heads are 0 to 1"));
}

TEST_P(KvCache, CompactSurvivesKeysWithABiasOfNorm600) {
  // As in Qwen2.5, the bias is in the channels that RoPE turns slowest.
  checkpoint_.metadata.set("qwen2.rope.freq_base", 1e6F);
  std::vector<float> bias(128);
  for (const int channel : {30, 31, 62, 63}) bias[channel] = bias[64 + channel] = 300;
  for (const char* name : {"blk.0.attn_k.bias", "blk.1.attn_k.bias"}) {
    set_tensor(checkpoint_, name, {128}, bias);
  }
  const Logits exact = logits_with({});
  const double compact = deviation(logits_with(options_of("compact")), exact);
  EXPECT_LT(compact, 0.1);
  EXPECT_GT(deviation(logits_with(options_of("affine4")), exact), 5 * compact);
}

TEST_P(KvCache, AShortlistIsExactUntilItLeavesAPageOut) {
  const Logits exact = logits_with({});
  const Logits logits = logits_with(shortlisted("f16", 1));
  EXPECT_LE(distance(rows(logits, 0, 192), rows(exact, 0, 192)), bound());
  EXPECT_GT(distance(rows(logits, 192), rows(exact, 192)), 2 * kFloatBound);
  EXPECT_LE(distance(logits_with(shortlisted("f16", 3)), exact), bound());
}

TEST_P(KvCache, ACutInsideACompressedPageIsComputedAgain) {
  const KvOptions kv = kv_preset("affine3");
  // Passes that divide a page are cut alike both times, so that no rounding tips a code.
  LanguageModel model = model_with(kv, 32);
  const Logits expected = run_alone(model, tokens_);
  Sequence sequence = model.new_sequence();
  run(model, sequence, Tokens(tokens_).first(100), Predict::None);
  run(model, sequence, random_tokens(120, 2), Predict::None);
  sequence.truncate(100);
  EXPECT_LE(distance(run(model, sequence, Tokens(tokens_).subspan(100)), rows(expected, 100, 170)),
            bound());
  EXPECT_TRUE(std::ranges::equal(sequence.tokens(), tokens_));
}

TEST_P(KvCache, ForksShareTheirPrefix) {
  for (const KvOptions& kv : {KvOptions(), options_of("compact", 64)}) {
    const Logits expected = logits_with(kv);
    LanguageModel model = model_with(kv);
    {
      Sequence parent = model.new_sequence();
      run(model, parent, Tokens(tokens_).first(200), Predict::None);
      const size_t bytes = model.kv_bytes_in_use();
      Sequence child = model.fork(parent);
      EXPECT_EQ(model.kv_bytes_in_use(), bytes);
      EXPECT_TRUE(refuses([&] { model.fork(parent); }, "sequences are in use"));
      parent.truncate(130);
      const Logits logits = model.logits({{{&parent, random_tokens(90, 2), Predict::None},
                                           {&child, Tokens(tokens_).subspan(200), Predict::All}}});
      EXPECT_LE(distance(logits, rows(expected, 200, 70)), bound());
    }
    EXPECT_EQ(model.kv_bytes_in_use(), 0);
  }
}

TEST(KvOptions, CompactTakesAtMost36PercentAt4096Tokens) {
  const Checkpoint checkpoint = TinyModel{}.checkpoint();
  const Device device = Device::open("cpu");
  const LanguageModel f16(checkpoint, device, {.context = 4096});
  LanguageModel compact(checkpoint, device, {.context = 4096, .kv = kv_preset("Compact")});
  Sequence sequence = compact.new_sequence();
  const std::vector<Token> tokens = random_tokens(4096);
  run(compact, sequence, Tokens(tokens).first(4095), Predict::None);
  EXPECT_LE(compact.kv_bytes_in_use(), 0.36 * 4095 * f16.kv_bytes_per_token());
  run(compact, sequence, Tokens(tokens).last(1), Predict::None);
  EXPECT_EQ(compact.kv_bytes_in_use() / 4096, compact.kv_bytes_per_token());
}

TEST(KvOptions, AreRefusedBeforeAnyMatrixIsRead) {
  Checkpoint checkpoint = TinyModel{}.checkpoint();
  for (CheckpointTensor& tensor : checkpoint.tensors) {
    if (tensor.shape.size() == 2) tensor.read = []() -> PackedMatrix { throw Error("was read"); };
  }
  const auto refused = [&](const KvOptions& kv, std::string_view cause) {
    return refuses([&] { LanguageModel(checkpoint, Device::open("cpu"), {.kv = kv}); }, cause);
  };
  const PageFormat sketch = parse_page_format("sketch");
  EXPECT_TRUE(refused({.window = -1}, "window of the KV cache must be at least 0, not -1"));
  EXPECT_TRUE(refused({.values = sketch}, "sketch pages hold only keys"));
  EXPECT_TRUE(refused({.keys = {PageMode::Affine, 5}}, "2, 3, 4 or 8 bits, not 5"));
  EXPECT_TRUE(refused({.keys = parse_page_format("project:svd-shared")}, "cannot share a basis"));
  EXPECT_TRUE(refused({.layers = {{2}}}, "layer 2, but the layers are 0 to 1"));
  EXPECT_TRUE(refused({.layers = {{1}, {1}}}, "layer 1 twice"));
  EXPECT_TRUE(refused({.keys = sketch}, "was read"));
  EXPECT_TRUE(refuses([] { kv_preset("q4_0"); }, "'q4_0' is neither compact nor a page format"));
  EXPECT_TRUE(refuses([] { kv_preset("M2"); }, "holds only keys"));
}

TEST(KvOptions, ThoseThatCannotTakeEffectAreWarnedOf) {
  const auto warnings = [](const KvOptions& kv, int context = 320) {
    return warnings_of([&] {
      LanguageModel(TinyModel().checkpoint(), Device::open("cpu"), {.context = context, .kv = kv});
    });
  };
  EXPECT_EQ(warnings({}), "");
  EXPECT_EQ(warnings(options_of("affine4", 64)), "");
  EXPECT_EQ(warnings(shortlisted("f16", 1)), "");
  for (const auto& [kv, name] : {std::pair(options_of("f16", 64), "--kv-window"),
                                 {options_of("f16", 0, 4), "--kv-sink"},
                                 {options_of("affine4", 512), "(--kv)"},
                                 {shortlisted("f16", 9), "--shortlist"},
                                 {KvOptions{.sparse = 2}, "--sparse"}}) {
    EXPECT_NE(warnings(kv).find(name), std::string::npos) << name;
  }
  EXPECT_NE(warnings({}, 321).find("trained for 320"), std::string::npos);
}

}  // namespace
}  // namespace packdot
