#include "models/synthetic_shapes.h"

#include <fmt/ranges.h>

#include <array>

#include "core/check.h"
#include "core/names.h"
#include "packdot/ops.h"
#include "packdot/synthesize.h"

namespace packdot {
namespace {

/// Longer than the real models', to let benchmarks go deep.
constexpr uint32_t kSyntheticContext = 262144;

class KeyWriter;

struct SyntheticShape {
  std::string_view name;
  void (KeyWriter::*family)();
  uint32_t layers;
  uint32_t width;
  uint32_t ffn_width;
  uint32_t heads;
  uint32_t kv_heads;
  bool tied = false;
  uint32_t experts = 0;
  uint32_t chosen_experts = 0;
  uint32_t delta_heads = 0;
};

/// A function for each family.
class KeyWriter {
 public:
  explicit KeyWriter(const SyntheticShape& shape) : shape_(shape) { model.tied = shape.tied; }

  void qwen3() { start(shape_.experts > 0 ? "qwen3moe" : "qwen3", 151936, 128, 1e6F); }

  void qwen35() {
    constexpr uint32_t kDeltaHeadSize = 128;
    start(shape_.experts > 0 ? "qwen35moe" : "qwen35", 248320, 256, 1e7F);
    if (shape_.experts > 0) set("expert_shared_feed_forward_length", shape_.ffn_width);
    set("rope.dimension_count", 64U);
    set("rope.dimension_sections", std::vector<int32_t>{11, 11, 10, 0});
    set("full_attention_interval", std::min(shape_.layers, 4U));
    set("ssm.conv_kernel", uint32_t{DeltaNet::kTaps});
    set("ssm.state_size", kDeltaHeadSize);
    set("ssm.group_count", 16U);
    set("ssm.time_step_rank", shape_.delta_heads);
    set("ssm.inner_size", shape_.delta_heads * kDeltaHeadSize);
  }

  void gemma4() {
    start("gemma4", 262144, 512, 1e6F);
    if (shape_.experts > 0) set("feed_forward_length", 3 * shape_.ffn_width);
    std::vector<bool> windowed;
    std::vector<uint32_t> kv_heads;
    for (uint32_t i = 1; i <= shape_.layers; ++i) {
      windowed.push_back(i % 6 != 0 && i < shape_.layers);
      kv_heads.push_back(windowed.back() ? shape_.kv_heads : shape_.kv_heads / 4);
    }
    set("attention.head_count_kv", kv_heads);
    set("attention.sliding_window", 1024U);
    set("attention.sliding_window_pattern", windowed);
    for (const char* key :
         {"attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"})
      set(key, 256U);
    set("rope.dimension_count", 512U);
    set("rope.freq_base_swa", 1e4F);
    set("embedding_length_per_layer_input", 0U);
    set("final_logit_softcapping", 30.0F);
    model.global_k_is_v = true;
    model.rope_freqs.assign(64, 1);
    model.rope_freqs.resize(256, 1e30F);
  }

  void gpt_oss() {
    start("gpt-oss", 201088, 64, 150000);
    set("attention.sliding_window", 128U);
    set("rope.scaling.type", std::string("yarn"));
    set("rope.scaling.factor", 32.0F);
    set("rope.scaling.original_context_length", 4096U);
  }

  void glm() {
    start("deepseek2", 154880, 576, 1e6F);
    sigmoid_experts(1, 10240, 1.8F);
    set("attention.value_length", 512U);
    set("attention.key_length_mla", 256U);
    set("attention.value_length_mla", 256U);
    set("attention.kv_lora_rank", 512U);
    set("attention.q_lora_rank", 768U);
  }

  /// Cut to a few layers, it has only those with an index.
  void minimax() {
    start("minimax-m3", 200064, 128, 5e6F);
    sigmoid_experts(shape_.layers / 20, 12288, 2);
    set("attention.indexer.head_count", shape_.kv_heads);
    set("attention.indexer.key_length", 128U);
    set("attention.indexer.top_k", 16U);
    set("attention.indexer.block_size", 128U);
    set("attention.indexer.local_blocks", 1U);
  }

  /// The baseline for its sparse attention.
  void dense_minimax() {
    minimax();
    set("attention.indexer.types", std::vector<bool>(shape_.layers));
  }

  SyntheticModel model;

 private:
  void set(const char* key, Metadata::Value value) {
    model.metadata.set(architecture_ + "." + key, std::move(value));
  }

  void start(const std::string& architecture, uint32_t vocabulary, uint32_t head_size,
             float rope_base) {
    architecture_ = architecture;
    model.vocabulary = static_cast<int>(vocabulary);
    model.metadata.set("general.architecture", architecture);
    model.metadata.set("general.name", fmt::format("{} with random weights", shape_.name));
    set("block_count", shape_.layers);
    set("context_length", kSyntheticContext);
    set("embedding_length", shape_.width);
    set("feed_forward_length", shape_.ffn_width * std::max(shape_.chosen_experts, 1U));
    set("vocab_size", vocabulary);
    set("attention.head_count", shape_.heads);
    set("attention.head_count_kv", shape_.kv_heads);
    set("attention.key_length", head_size);
    set("attention.value_length", head_size);
    set("attention.layer_norm_rms_epsilon", 1e-6F);
    set("rope.freq_base", rope_base);
    if (shape_.experts == 0) return;
    set("expert_count", shape_.experts);
    set("expert_used_count", shape_.chosen_experts);
    set("expert_feed_forward_length", shape_.ffn_width);
  }

  void sigmoid_experts(uint32_t dense_layers, uint32_t dense_width, float scale) {
    set("leading_dense_block_count", dense_layers);
    set("feed_forward_length", dense_width);
    set("expert_shared_count", 1U);
    set("expert_gating_func", 2U);
    set("expert_weights_scale", scale);
    set("expert_weights_norm", true);
    set("rope.dimension_count", 64U);
  }

  SyntheticShape shape_;
  std::string architecture_;
};

constexpr auto kSyntheticShapes = std::to_array<SyntheticShape>({
    {"qwen3-8b", &KeyWriter::qwen3, 36, 4096, 12288, 32, 8},
    {"qwen3-1.7b", &KeyWriter::qwen3, 28, 2048, 6144, 16, 8, true},
    {"qwen3-30b-a3b", &KeyWriter::qwen3, 48, 2048, 768, 32, 4, false, 128, 8},
    {"qwen3.8-27b", &KeyWriter::qwen35, 64, 5120, 17408, 24, 4, false, 0, 0, 48},
    {"qwen3.6-35b-a3b", &KeyWriter::qwen35, 40, 2048, 512, 16, 2, false, 256, 8, 32},
    {"gemma4-26b-a4b", &KeyWriter::gemma4, 30, 2816, 704, 16, 8, true, 128, 8},
    {"gemma4-31b", &KeyWriter::gemma4, 60, 5376, 21504, 32, 16, true},
    {"gpt-oss-20b", &KeyWriter::gpt_oss, 24, 2880, 2880, 64, 8, false, 32, 4},
    {"glm-4.7-flash", &KeyWriter::glm, 47, 2048, 1536, 20, 1, false, 64, 4},
    {"minimax-m3", &KeyWriter::minimax, 60, 6144, 3072, 64, 4, false, 128, 4},
    {"minimax-m3-dense", &KeyWriter::dense_minimax, 60, 6144, 3072, 64, 4, false, 128, 4},
});

}  // namespace

std::vector<std::string_view> synthetic_shapes() {
  std::vector<std::string_view> names;
  names.reserve(kSyntheticShapes.size());
  for (const SyntheticShape& shape : kSyntheticShapes) names.push_back(shape.name);
  return names;
}

SyntheticModel synthetic_model(std::string_view name, uint32_t layers) {
  const auto known = std::ranges::find(kSyntheticShapes, lower_case(name), &SyntheticShape::name);
  check(known != kSyntheticShapes.end(), "unknown shape '{}': choose from {}", name,
        fmt::join(synthetic_shapes(), ", "));
  SyntheticShape shape = *known;
  if (layers != 0) shape.layers = layers;
  KeyWriter writer(shape);
  (writer.*shape.family)();
  return std::move(writer.model);
}

}  // namespace packdot
