// Keys, values and logits at the edges of what their types hold.
#include <gtest/gtest.h>

#include "models/logits.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

PACKDOT_DEVICE_SUITE(NumberRange);

/// Multiplies `count` of a tensor's values from `first` on, or all of them.
void magnify(Checkpoint& model, const std::string& name, float factor, size_t first = 0,
             size_t count = std::dynamic_extent) {
  const CheckpointTensor* tensor = model.find(name);
  if (tensor == nullptr) return;
  std::vector<float> values = dequantize(tensor->read());
  for (float& value : std::span(values).subspan(first, count)) value *= factor;
  set_tensor(model, name, std::vector(tensor->shape), values);
}

TEST_P(NumberRange, KeysAndValuesOfAnySizeGiveTheSameLogits) {
  const std::vector<Token> tokens = random_tokens(70);
  for (const char* architecture : {"qwen2", "qwen3"}) {
    const Checkpoint plain = TinyModel{architecture}.checkpoint();
    LanguageModel model(plain, device());
    const Logits expected = run_alone(model, tokens);
    const std::string norm = plain.find("blk.1.attn_k_norm.weight") != nullptr ? "_norm" : "";
    for (const float factor : {0x1p18F, 0x1p-22F}) {
      Checkpoint scaled = plain;
      for (const char* part : {".weight", ".bias"}) {
        magnify(scaled, "blk.1.attn_k" + norm + part, factor);
        magnify(scaled, "blk.1.attn_q" + norm + part, 1 / factor);
        magnify(scaled, std::string("blk.0.attn_v") + part, factor);
      }
      magnify(scaled, "blk.0.attn_output.weight", 1 / factor);
      LanguageModel other(scaled, device());
      EXPECT_LE(distance(run_alone(other, tokens), expected), kFloatBound)
          << architecture << " times " << factor;
    }
  }
}

TEST_P(NumberRange, WhatIsNotFiniteIsAnErrorHoweverATokenIsChosen) {
  constexpr size_t kWidth = 256;
  for (const auto& [name, factor] : {std::pair("blk.0.attn_k.weight", 1e9F),
                                     {"blk.1.attn_v.weight", 1e9F},
                                     {"output.weight", 3e38F}}) {
    Checkpoint broken = TinyModel().checkpoint();
    magnify(broken, name, factor, 5 * kWidth, kWidth);
    magnify(broken, "output_norm.weight", 1e4F);
    for (const char* preset : {"f16", "affine4"}) {
      LanguageModel model(broken, device(), {.kv = kv_preset(preset)});
      for (const int length : {1, 200}) {
        SCOPED_TRACE(testing::Message() << name << ", " << preset << ", " << length << " tokens");
        const std::vector<Token> tokens = random_tokens(length);
        const auto refused = [&](auto predict) {
          Sequence sequence = model.new_sequence();
          const ModelInput input = {&sequence, tokens};
          return refuses([&] { predict(std::span(&input, 1)); }, "not finite");
        };
        Sampler sampler;
        EXPECT_TRUE(refused([&](auto inputs) { model.logits(inputs); }));
        EXPECT_TRUE(refused([&](auto inputs) { model.greedy(inputs); }));
        EXPECT_TRUE(refused([&](auto inputs) { model.sample(inputs, sampler); }));
      }
    }
  }
}

}  // namespace
}  // namespace packdot
