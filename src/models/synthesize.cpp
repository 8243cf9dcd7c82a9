#include "packdot/synthesize.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "core/check.h"
#include "core/names.h"
#include "families/family.h"
#include "families/tensor_table.h"
#include "io/input_file.h"
#include "io/recipe.h"
#include "io/tokenizer_keys.h"

namespace packdot {
namespace {

struct SyntheticShape {
  std::string_view name;
  uint32_t layers;
  uint32_t width;
  uint32_t ffn_width;
  uint32_t heads;
  uint32_t kv_heads;
  bool tied = false;
  uint32_t experts = 0;
  uint32_t chosen_experts = 0;
  uint32_t delta_heads = 0;  ///< with any, it is a Qwen3.5

  uint32_t vocabulary() const { return delta_heads > 0 ? 248320 : 151936; }
};

constexpr std::array<SyntheticShape, 5> kSyntheticShapes = {{
    {"qwen3-8b", 36, 4096, 12288, 32, 8},
    {"qwen3-1.7b", 28, 2048, 6144, 16, 8, true},
    {"qwen3-30b-a3b", 48, 2048, 768, 32, 4, false, 128, 8},
    {"qwen3.8-27b", 64, 5120, 17408, 24, 4, false, 0, 0, 48},
    {"qwen3.6-35b-a3b", 40, 2048, 512, 16, 2, false, 256, 8, 32},
}};
/// Longer than the real models', to let benchmarks go deep.
constexpr uint32_t kSyntheticContext = 262144;

/// SentencePiece with a token for each byte. The others are words that no text is encoded to.
void add_stand_in_tokenizer(Metadata& metadata, size_t size) {
  namespace keys = tokenizer_keys;
  using Type = keys::TokenType;
  std::vector<std::string> tokens;
  std::vector<int32_t> types;
  const auto add = [&](std::string token, Type type) {
    tokens.push_back(std::move(token));
    types.push_back(static_cast<int32_t>(type));
  };
  add("<unk>", Type::Unknown);
  add("<s>", Type::Control);
  add("</s>", Type::Control);
  for (int byte = 0; byte < 256; ++byte) add(fmt::format("<0x{:02X}>", byte), Type::Byte);
  add("\u2581", Type::Normal);
  while (tokens.size() < size) add(fmt::format("\u2581w{}", tokens.size()), Type::Normal);
  metadata.set(keys::kModel, std::string("llama"));
  metadata.set(keys::kScores, std::vector<float>(tokens.size()));
  metadata.set(keys::kTokens, std::move(tokens));
  metadata.set(keys::kTypes, std::move(types));
  metadata.set(keys::kUnknown, uint32_t{0});
  metadata.set(keys::kBos, uint32_t{1});
  metadata.set(keys::kEos, uint32_t{2});
}

Metadata metadata_of(const SyntheticShape& shape) {
  const bool hybrid = shape.delta_heads > 0;
  const uint32_t head_size = hybrid ? 256 : 128;
  const std::string architecture =
      fmt::format("qwen3{}{}", hybrid ? "5" : "", shape.experts > 0 ? "moe" : "");
  Metadata metadata;
  const auto set = [&](const char* key, auto value) {
    metadata.set(architecture + "." + key, value);
  };
  metadata.set("general.architecture", architecture);
  metadata.set("general.name", fmt::format("{} with random weights", shape.name));
  set("block_count", shape.layers);
  set("context_length", kSyntheticContext);
  set("embedding_length", shape.width);
  set("feed_forward_length", shape.ffn_width * std::max(shape.chosen_experts, 1U));
  set("vocab_size", shape.vocabulary());
  set("attention.head_count", shape.heads);
  set("attention.head_count_kv", shape.kv_heads);
  set("attention.key_length", head_size);
  set("attention.value_length", head_size);
  set("attention.layer_norm_rms_epsilon", 1e-6F);
  set("rope.freq_base", hybrid ? 1e7F : 1e6F);
  if (shape.experts > 0) {
    set("expert_count", shape.experts);
    set("expert_used_count", shape.chosen_experts);
    set("expert_feed_forward_length", shape.ffn_width);
    if (hybrid) set("expert_shared_feed_forward_length", shape.ffn_width);
  }
  if (hybrid) {
    constexpr uint32_t kDeltaHeadSize = 128;
    set("rope.dimension_count", head_size / 4);
    set("rope.dimension_sections", std::vector<int32_t>{11, 11, 10, 0});
    set("full_attention_interval", std::min(shape.layers, 4U));
    set("ssm.conv_kernel", uint32_t{DeltaNet::kTaps});
    set("ssm.state_size", kDeltaHeadSize);
    set("ssm.group_count", uint32_t{16});
    set("ssm.time_step_rank", shape.delta_heads);
    set("ssm.inner_size", shape.delta_heads * kDeltaHeadSize);
  }
  add_stand_in_tokenizer(metadata, shape.vocabulary());
  return metadata;
}

/// FNV-1a: unlike std::hash, it gives the same file with every compiler.
uint64_t seed_of(std::string_view name) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const unsigned char letter : name) hash = (hash ^ letter) * 0x100000001B3;
  return hash;
}

/// Random layers would drown the embedding in what all tokens share, and every token would then
/// pick the same experts. So the layers get small inputs, and a router has rows of one length that
/// are centred on zero.
PackedMatrix spreading_tokens(TensorRole role, PackedMatrix weights) {
  if (role != TensorRole::AttentionNorm && role != TensorRole::FeedForwardNorm &&
      role != TensorRole::PostAttentionNorm && role != TensorRole::Router)
    return weights;
  std::vector<float> values = dequantize(weights);
  for (float& value : values) {
    value = role == TensorRole::Router
                ? std::copysign(0.25F, value)
                : value / (role == TensorRole::AttentionNorm ? 256.0F : 16.0F);
  }
  return quantize(values, weights.rows, weights.cols, Format::F32);
}

/// From the gains of a norm to rates between -1 and -1/1024.
PackedMatrix as_decay_rates(const PackedMatrix& gains) {
  std::vector<float> values = dequantize(gains);
  for (float& value : values) value = -std::exp2(5 - 10 * value);
  return quantize(values, 1, gains.cols, Format::F32);
}

}  // namespace

PackedMatrix random_tensor(const CheckpointTensor& tensor, Format format, int threads) {
  const uint64_t seed = seed_of(tensor.name);
  if (tensor.shape.size() > 1) {
    const int64_t rows = tensor.shape.size() == 3 ? row_count(tensor.shape) : tensor.shape[0];
    return random_matrix(format, rows, element_count(tensor.shape) / rows, seed,
                         {.threads = threads});
  }
  std::mt19937_64 random(seed);
  std::vector<float> gains(element_count(tensor.shape));
  for (float& gain : gains) gain = 0.5F + static_cast<float>(random() >> 40) * 0x1p-24F;
  return quantize(gains, 1, std::ssize(gains), Format::F32);
}

std::vector<std::string_view> synthetic_shapes() {
  std::vector<std::string_view> names;
  names.reserve(kSyntheticShapes.size());
  for (const SyntheticShape& shape : kSyntheticShapes) names.push_back(shape.name);
  return names;
}

Checkpoint synthesize(std::string_view name, std::string_view type,
                      const SynthesizeOptions& options) {
  const auto known = std::ranges::find(kSyntheticShapes, lower_case(name), &SyntheticShape::name);
  check(known != kSyntheticShapes.end(), "unknown shape '{}': choose from {}", name,
        fmt::join(synthetic_shapes(), ", "));
  SyntheticShape shape = *known;
  if (options.layers != 0) shape.layers = options.layers;

  Checkpoint model = {metadata_of(shape)};
  ModelSpec spec = spec_of(model.metadata);
  spec.vocabulary = static_cast<int>(shape.vocabulary());
  spec.tied = shape.tied;
  for (const TensorSpec& tensor : tensor_table(spec))
    model.tensors.push_back({weight_name(tensor.role, tensor.layer), tensor.shape});
  const auto produce = [=](const CheckpointTensor& tensor, Format format) {
    const PackedMatrix weights = random_tensor(tensor, format, options.threads);
    if (tensor.name.ends_with(info_of(TensorRole::DecayRates).name)) return as_decay_rates(weights);
    const RoleInfo* role = role_named(tensor.name);
    return shape.experts > 0 && role != nullptr ? spreading_tokens(role->role, weights) : weights;
  };
  // Speed is compared type by type, so the name of a format means that format alone.
  return Recipe(type, {.pure = known_format(lower_case(type)).has_value()}).apply(model, produce);
}

}  // namespace packdot
