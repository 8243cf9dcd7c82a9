#include <gtest/gtest.h>

#include "families/family.h"
#include "models/logits.h"
#include "packdot/quantize.h"
#include "packdot/synthesize.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {

Family granite_family();  // from docs/families.md

namespace {

PACKDOT_DEVICE_SUITE(ExpertsModel);

void scale_tensors(Checkpoint& model, std::string_view ending, float factor) {
  for (const CheckpointTensor& tensor : std::vector(model.tensors)) {
    if (!tensor.name.ends_with(ending)) continue;
    std::vector<float> values = dequantize(tensor.read());
    for (float& value : values) value *= factor;
    set_tensor(model, tensor.name, tensor.shape, values);
  }
}

TEST(Families, TheManualsExampleIsALlamaWithMultipliers) {
  families().push_back(granite_family());
  Checkpoint granite = TinyModel{}.checkpoint();
  granite.metadata = HfConfig(nlohmann::json::parse(R"({
      "model_type": "granite", "num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 256,
      "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 200, "rms_norm_eps": 1e-5,
      "attention_multiplier": 0.0625, "embedding_multiplier": 12, "residual_multiplier": 0.25,
      "logits_scaling": 2})"))
                         .metadata;
  LanguageModel model(granite, Device::open("cpu"));
  families().pop_back();

  Checkpoint llama = TinyModel{}.checkpoint();
  scale_tensors(llama, "attn_q.weight", 0.5F);
  scale_tensors(llama, "token_embd.weight", 12);
  scale_tensors(llama, "attn_output.weight", 0.25F);
  scale_tensors(llama, "ffn_down.weight", 0.25F);
  scale_tensors(llama, "output_norm.weight", 0.5F);
  LanguageModel twin(llama, Device::open("cpu"));
  const std::vector<Token> tokens = random_tokens(20);
  EXPECT_LT(distance(run_alone(model, tokens), run_alone(twin, tokens)), 1e-4);
}

/// A Qwen3 whose layers have four experts, which are all copies of its own feed-forward.
Checkpoint with_equal_experts(bool fused) {
  constexpr uint32_t kExperts = 4;
  const Checkpoint dense = TinyModel{"qwen3"}.checkpoint();
  Checkpoint model = {.tensors = dense.tensors};
  for (const auto& [key, value] : dense.metadata.entries()) {
    if (key.starts_with("qwen3.")) model.metadata.set("qwen3moe" + key.substr(5), value);
  }
  model.metadata.set("general.architecture", std::string("qwen3moe"));
  model.metadata.set("qwen3moe.expert_count", kExperts);
  model.metadata.set("qwen3moe.expert_used_count", 2U);
  model.metadata.set("qwen3moe.expert_feed_forward_length", 256U);
  for (const std::string block : {"blk.0.", "blk.1."}) {
    const auto stack = [&](const std::string& name, const std::vector<std::string>& parts) {
      std::vector<float> values;
      for (size_t i = 0; i < kExperts * parts.size(); ++i) {
        const std::string part = block + parts[i % parts.size()] + ".weight";
        std::ranges::copy(dequantize(dense.find(part)->read()), std::back_inserter(values));
        std::erase_if(model.tensors, [&](const auto& tensor) { return tensor.name == part; });
      }
      set_tensor(model, block + name + ".weight", {kExperts, 256 * std::ssize(parts), 256}, values);
    };
    if (fused) {
      stack("ffn_gate_up_exps", {"ffn_gate", "ffn_up"});
    } else {
      stack("ffn_gate_exps", {"ffn_gate"});
      stack("ffn_up_exps", {"ffn_up"});
    }
    stack("ffn_down_exps", {"ffn_down"});
    set_tensor(model, block + "ffn_gate_inp.weight", {kExperts, 256},
               dequantize(random_matrix(Format::F32, kExperts, 256, 1)));
  }
  return model;
}

TEST_P(ExpertsModel, EqualExpertsAreTheDenseModel) {
  const std::vector<Token> tokens = random_tokens(40);
  LanguageModel dense(TinyModel{"qwen3"}.checkpoint(), device());
  const Logits expected = run_alone(dense, tokens);
  EXPECT_EQ(dense.mean_chosen_experts(), 0);
  for (const bool fused : {false, true}) {
    LanguageModel model(with_equal_experts(fused), device());
    Sequence sequence = model.new_sequence();
    EXPECT_LT(distance(run(model, sequence, Tokens(tokens).first(39)), rows(expected, 0, 39)),
              kFloatBound);
    EXPECT_EQ(model.mean_chosen_experts(), 4);
    EXPECT_LT(distance(run(model, sequence, Tokens(tokens).last(1)), rows(expected, 39)),
              kFloatBound);
    EXPECT_EQ(model.mean_chosen_experts(), 2);
  }
}

TEST(Families, QuantisingLeavesRoutersInF32) {
  for (const char* type : {"q4_k_m", "bf16", "nvfp4"}) {
    const Checkpoint model = quantize(with_equal_experts(false), type);
    EXPECT_EQ(model.find("blk.1.ffn_gate_inp.weight")->type, "f32");
    EXPECT_EQ(model.find("blk.1.ffn_down_exps.weight")->type, type[0] == 'q' ? "q6_k" : type);
    EXPECT_EQ(model_spec(model).experts, 4);
  }
}

TEST(Families, ExpertsAreCheckedLikeOtherTensors) {
  Checkpoint model = with_equal_experts(true);
  model.metadata.set("qwen3moe.expert_used_count", 5U);
  EXPECT_TRUE(refuses([&] { model_spec(model); }, "expert_used_count"));
  model.metadata.set("qwen3moe.expert_used_count", 2U);
  set_tensor(model, "blk.0.ffn_up_shexp.weight", {1, 1}, {1});
  EXPECT_TRUE(refuses([&] { model_spec(model); }, "blk.0.ffn_up_shexp.weight has no place"));
  model.metadata.set("qwen3moe.expert_gating_func", 2U);
  EXPECT_TRUE(refuses([&] { model_spec(model); }, "qwen3moe.expert_gating_func is not supported"));
}

TEST(Families, TheSyntheticMixtureHasItsRealSize) {
  const Checkpoint model = synthesize("qwen3-30b-a3b", "q4_k_m");
  double bytes = 0;
  for (const CheckpointTensor& tensor : model.tensors) bytes += static_cast<double>(tensor.nbytes);
  EXPECT_NEAR(bytes, 18.55e9, 0.05e9);
  const Tokenizer tokenizer(model.metadata);
  EXPECT_EQ(tokenizer.size(), model_spec(model).vocabulary);
  EXPECT_EQ(tokenizer.decode(tokenizer.encode("any téxt")), "any téxt");
}

}  // namespace
}  // namespace packdot
