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
#include "models/synthetic_shapes.h"

namespace packdot {
namespace {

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

/// FNV-1a: unlike std::hash, it gives the same file with every compiler.
uint64_t seed_of(std::string_view name) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const unsigned char letter : name) hash = (hash ^ letter) * 0x100000001B3;
  return hash;
}

/// Random layers would drown the embedding in what all tokens share, and every token would then
/// pick the same experts. So what the layers add is kept small, and a router has rows of one length
/// that are centred on zero. Returns the factor for a vector.
float spreading_factor(const ModelSpec& spec, std::string_view tensor) {
  using enum TensorRole;
  if (is_bias(tensor)) return 0x1p-12F;
  const RoleInfo* info = role_named(tensor);
  if (info == nullptr) return 1;
  if (info->role == (spec.post_norms ? PostAttentionNorm : AttentionNorm)) return 1.0F / 256;
  return info->role == (spec.post_norms ? PostFeedForwardNorm : spec.feed_forward_norm) ? 1.0F / 16
                                                                                        : 1;
}

PackedMatrix spreading_tokens(const ModelSpec& spec, std::string_view tensor,
                              PackedMatrix weights) {
  const RoleInfo* info = role_named(tensor);
  const bool routes = info != nullptr && info->role == TensorRole::Router;
  const float factor = spreading_factor(spec, tensor);
  if (!routes && factor == 1) return weights;
  std::vector<float> values = dequantize(weights);
  for (float& value : values) value = routes ? std::copysign(0.25F, value) : value * factor;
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

Checkpoint synthesize(std::string_view name, std::string_view type,
                      const SynthesizeOptions& options) {
  SyntheticModel shape = synthetic_model(name, options.layers);
  Checkpoint model = {std::move(shape.metadata)};
  add_stand_in_tokenizer(model.metadata, shape.vocabulary);
  ModelSpec spec = spec_of(model.metadata);
  spec.vocabulary = shape.vocabulary;
  spec.tied = shape.tied;
  for (LayerSpec& layer : spec.layer_specs) {
    if (auto* own = std::get_if<AttentionSpec>(&layer.mixer))
      own->values_from_keys = shape.global_k_is_v && own->window == 0;
  }
  for (const TensorSpec& tensor : tensor_table(spec)) {
    model.tensors.push_back({weight_name(tensor.role, tensor.layer), tensor.shape});
    if (spec.biased.contains(tensor.role))
      model.tensors.push_back(
          {tensor.name + ".bias", {tensor.shape.begin(), tensor.shape.end() - 1}});
  }
  if (spec.needs_rope_divisors)
    model.tensors.push_back({"rope_freqs.weight", {std::ssize(shape.rope_freqs)}});

  const auto produce = [spec, divisors = shape.rope_freqs, options](const CheckpointTensor& tensor,
                                                                    Format format) {
    if (tensor.name == "rope_freqs.weight")
      return quantize(divisors, 1, std::ssize(divisors), Format::F32);
    if (tensor.name == weight_name(TensorRole::LayerScale, layer_named(tensor.name)))
      return quantize(std::array{1.0F}, 1, 1, Format::F32);
    const PackedMatrix weights = random_tensor(tensor, format, options.threads);
    if (tensor.name.ends_with(info_of(TensorRole::DecayRates).name)) return as_decay_rates(weights);
    return spec.experts > 0 ? spreading_tokens(spec, tensor.name, weights) : weights;
  };
  // Speed is compared type by type, so the name of a format means that format alone. Only gpt-oss
  // in MXFP4 has its published mix.
  const std::optional<Format> format = known_format(lower_case(type));
  const bool published = format == Format::MXFP4 && spec.architecture == "gpt-oss";
  return Recipe(type, {.pure = format && !published}).apply(model, produce);
}

}  // namespace packdot
