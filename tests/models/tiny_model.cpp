#include "models/tiny_model.h"

#include <cmath>
#include <memory>
#include <random>

#include "families/family.h"
#include "families/tensor_table.h"
#include "io/input_file.h"
#include "packdot/denoiser.h"

namespace packdot {

void set_tensor(Checkpoint& checkpoint, const std::string& name, const std::vector<int64_t>& shape,
                const std::vector<float>& values) {
  const auto owner = std::make_shared<std::vector<float>>(values);
  PackedMatrix matrix = {.rows = std::ssize(values) / shape.back(),
                         .cols = shape.back(),
                         .data = std::as_bytes(std::span(*owner)),
                         .owner = owner};
  std::erase_if(checkpoint.tensors, [&](const auto& tensor) { return tensor.name == name; });
  checkpoint.tensors.push_back({name, shape, "f32", matrix.nbytes(), [matrix] { return matrix; }});
}

Checkpoint TinyModel::checkpoint() const {
  constexpr uint32_t kLayers = 2, kWidth = 256, kFfnWidth = 256, kHeads = 4, kKvHeads = 2;
  const uint32_t head_size = architecture == "qwen3" ? 128 : 64;
  Checkpoint result;
  const auto set = [&](const char* key, Metadata::Value value) {
    result.metadata.set(architecture + "." + key, std::move(value));
  };
  result.metadata.set("general.architecture", architecture);
  set("block_count", kLayers);
  set("context_length", 320U);
  set("embedding_length", kWidth);
  set("feed_forward_length", kFfnWidth);
  set("attention.head_count", kHeads);
  set("attention.head_count_kv", kKvHeads);
  set("attention.key_length", head_size);
  set("attention.layer_norm_rms_epsilon", 1e-5F);

  std::mt19937_64 random(seed);
  const auto add = [&](const std::string& name, const std::vector<int64_t>& shape, float centre,
                       float spread) {
    std::vector<float> values(shape.size() == 1 ? shape[0] : shape[0] * shape[1]);
    for (float& value : values) {
      value = centre + spread * (static_cast<float>(random() >> 40) * 0x1p-23F - 1);
    }
    set_tensor(result, name, shape, values);
  };
  // Outputs then have about the size of inputs, so scores and logits have a deviation near 1.
  const auto matrix = [&](const std::string& name, int64_t rows, int64_t cols) {
    add(name + ".weight", {rows, cols}, 0, 0.1F);
  };
  const auto norm = [&](const std::string& name, int64_t size) {
    add(name + ".weight", {size}, 1, 0.5F);
  };

  matrix("token_embd", kVocabulary, kWidth);
  for (uint32_t layer = 0; layer < kLayers; ++layer) {
    const std::string block = "blk." + std::to_string(layer) + ".";
    for (const auto& [name, heads] :
         {std::pair{"attn_q", kHeads}, {"attn_k", kKvHeads}, {"attn_v", kKvHeads}}) {
      matrix(block + name, heads * head_size, kWidth);
      if (architecture == "qwen2") add(block + name + ".bias", {heads * head_size}, 0, 0.3F);
    }
    if (architecture == "qwen3") {
      norm(block + "attn_q_norm", head_size);
      norm(block + "attn_k_norm", head_size);
    }
    norm(block + "attn_norm", kWidth);
    matrix(block + "attn_output", kWidth, kHeads * head_size);
    norm(block + "ffn_norm", kWidth);
    matrix(block + "ffn_gate", kFfnWidth, kWidth);
    matrix(block + "ffn_up", kFfnWidth, kWidth);
    matrix(block + "ffn_down", kWidth, kFfnWidth);
  }
  norm("output_norm", kWidth);
  if (!tied) matrix("output", kVocabulary, kWidth);
  return result;
}

Checkpoint with_random_values(const std::vector<CheckpointTensor>& tensors) {
  Checkpoint result;
  for (const CheckpointTensor& tensor : tensors) {
    const int64_t count = element_count(tensor.shape);
    std::vector<float> values = seeded_noise(result.tensors.size(), count);
    const float gain = std::sqrt(static_cast<float>(tensor.shape[0]) / static_cast<float>(count));
    const float centre = tensor.name.ends_with("bias") ? 0 : 1;
    for (float& value : values)
      value = tensor.shape.size() == 1 ? centre + 0.1F * value : gain * value;
    set_tensor(result, tensor.name, tensor.shape, values);
  }
  return result;
}

Checkpoint windowed(const std::vector<bool>& layers) {
  Checkpoint model = TinyModel{}.checkpoint();
  model.metadata.set("llama.context_length", 1024U);
  model.metadata.set("llama.attention.sliding_window", kSlidingWindow);
  if (!layers.empty()) model.metadata.set("llama.attention.sliding_window_pattern", layers);
  return model;
}

Checkpoint hybrid(uint32_t state_size, bool mtp) {
  Metadata metadata;
  metadata.set("general.architecture", std::string("qwen35"));
  for (const auto& [key, value] : {std::pair("block_count", mtp ? 4U : 3U),
                                   {"context_length", 4096U},
                                   {"embedding_length", 64U},
                                   {"feed_forward_length", 64U},
                                   {"attention.head_count", 2U},
                                   {"attention.head_count_kv", 1U},
                                   {"attention.key_length", 256U},
                                   {"rope.dimension_count", 64U},
                                   {"full_attention_interval", 2U},
                                   {"ssm.state_size", state_size},
                                   {"ssm.group_count", 1U},
                                   {"ssm.time_step_rank", 2U}}) {
    metadata.set(std::string("qwen35.") + key, value);
  }
  metadata.set("qwen35.attention.layer_norm_rms_epsilon", 1e-3F);
  if (mtp) metadata.set("qwen35.nextn_predict_layers", 1U);
  ModelSpec spec = spec_of(metadata);
  if (mtp) spec.layer_specs.push_back(spec.layer_specs[1]);
  spec.vocabulary = kVocabulary;
  std::vector<CheckpointTensor> tensors;
  for (const TensorSpec& tensor : tensor_table(spec))
    tensors.push_back({weight_name(tensor.role, tensor.layer), tensor.shape});
  Checkpoint model = with_random_values(tensors);
  model.metadata = metadata;
  for (const int layer : {0, 2})
    set_tensor(model, weight_name(TensorRole::DecayRates, layer), {2}, {-0.001F, -0.1F});
  return model;
}

std::vector<Token> random_tokens(int count, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random() % TinyModel::kVocabulary);
  return tokens;
}

}  // namespace packdot
