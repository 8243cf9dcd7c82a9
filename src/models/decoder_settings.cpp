#include "models/decoder_settings.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "core/check.h"
#include "io/architectures.h"
#include "io/tokenizer_keys.h"
#include "models/declarations.h"
#include "ops/op.h"
#include "runtime/page_pool.h"

namespace packdot {
namespace {

// Far above what real models need.
constexpr int kMostWidth = 1 << 20;
constexpr int kMostVocabulary = 1 << 24;
constexpr int kMostPositions = std::numeric_limits<int>::max();

struct Architecture {
  std::string_view name;
  RopePairing pairing;
  bool qk_norm;
};

constexpr Architecture kArchitectures[] = {{"llama", RopePairing::Adjacent, false},
                                           {"qwen2", RopePairing::Halves, false},
                                           {"qwen3", RopePairing::Halves, true}};

const Architecture& architecture_of(const Metadata& metadata) {
  const std::string type = metadata.text("general.type").value_or("model");
  check(type == "model", "this file is no model: its general.type is {:.100}", type);
  const std::optional<std::string> name = metadata.text("general.architecture");
  check(name.has_value(), "the model's metadata has no general.architecture");
  check_architecture(*name);
  return *std::ranges::find(kArchitectures, *name, &Architecture::name);
}

int vocabulary_of(const Checkpoint& checkpoint) {
  const CheckpointTensor* table = checkpoint.find("token_embd.weight");
  check(table != nullptr, "the model has no tensor token_embd.weight");
  const int64_t rows = table->shape.size() == 2 ? table->shape[0] : 0;
  check(rows >= 1 && rows <= kMostVocabulary,
        "tensor token_embd.weight must be a matrix of 1 to {} rows", kMostVocabulary);
  if (const auto* tokens = checkpoint.metadata.texts(tokenizer_keys::kTokens)) {
    check(std::ssize(*tokens) <= rows,
          "the vocabulary has {} tokens, but tensor token_embd.weight only {} rows", tokens->size(),
          rows);
  }
  return static_cast<int>(rows);
}

/// llama.cpp's converter writes this key both for transformers' attention_factor, which replaces
/// YaRN's magnitude, and for attn_factor, which multiplies it. Only the second is ever below 1.
double yarn_gain(const Declarations& keys, const RopeSettings& rope) {
  const double stated = keys.real("rope.scaling.yarn_attn_factor", 1);
  if (stated <= 1) return stated == 0 ? 1 : stated;
  check(std::abs(stated - rope_table(rope).magnitude) < 1e-4,
        "rope.scaling.yarn_attn_factor is {}, which may either replace YaRN's magnitude or "
        "multiply it: run or convert the model's folder, which tells",
        stated);
  return 1;
}

RopeSettings rope_of(const Declarations& keys, const ModelConfig& config) {
  keys.expect("rope.dimension_count", config.head_size);
  RopeSettings rope = {.head_size = config.head_size, .base = keys.real("rope.freq_base", 10000)};

  const std::string type = keys.text("rope.scaling.type", "linear");
  // Older files have the second key, and converters write 0 for "no scaling".
  const double factor = keys.real("rope.scaling.factor", keys.real("rope.scale_linear", 1));
  rope.factor = factor == 0 ? 1 : factor;
  if (type == "linear") {
    rope.scaling = RopeScaling::Linear;
  } else if (type == "yarn") {
    rope.scaling = RopeScaling::Yarn;
    rope.original_context =
        keys.count("rope.scaling.original_context_length", kMostPositions, config.trained_context);
    keys.expect("rope.scaling.yarn_beta_fast", 32);
    keys.expect("rope.scaling.yarn_beta_slow", 1);
    keys.expect("rope.scaling.yarn_ext_factor", 1);
    keys.expect_flag("rope.scaling.yarn_truncate", true);
    rope.gain = yarn_gain(keys, rope);
  } else {
    check(type == "none", "the RoPE scaling '{}' is not supported, only none, linear and yarn",
          type.substr(0, 100));
  }
  if (const double gain = keys.real("rope.scaling.attn_factor", 0); gain > 0) rope.gain *= gain;
  keys.ignore({"rope.scaling.finetuned", "rope.scaling.original_context_length",
               "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"});
  return rope;
}

}  // namespace

DecoderSettings::DecoderSettings(const Checkpoint& checkpoint)
    : DecoderSettings(checkpoint.metadata) {
  vocabulary = vocabulary_of(checkpoint);
}

DecoderSettings::DecoderSettings(const Metadata& metadata) {
  const Architecture& kind = architecture_of(metadata);
  architecture = kind.name;
  pairing = kind.pairing;
  qk_norm = kind.qk_norm;

  const Declarations keys(metadata, architecture + ".");
  keys.expect("expert_count", 0);
  layers = keys.count("block_count", kMostLayers);
  width = keys.count("embedding_length", kMostWidth);
  ffn_width = keys.count("feed_forward_length", kMostWidth);
  heads = keys.count("attention.head_count", kMostHeads);
  kv_heads = keys.count("attention.head_count_kv", kMostHeads, heads);
  check(heads % kv_heads == 0, "the model's {} heads are not a multiple of its {} KV heads", heads,
        kv_heads);
  head_size = keys.count("attention.key_length", kMaxHeadSize, width / heads);
  keys.expect("attention.value_length", head_size);
  trained_context = keys.count("context_length", kMostPositions);
  norm_eps = static_cast<float>(keys.real("attention.layer_norm_rms_epsilon"));
  rope = rope_of(keys, *this);
  attention_scale = static_cast<float>(keys.real("attention.scale", 0));
  keys.expect_flag("attention.causal", true);
  keys.expect_flag("is_causal", true);
  if (keys.real("attention.sliding_window", 0) > 0)
    window = keys.count("attention.sliding_window", kMostPositions);
  check_context(trained_context);
  keys.ignore({"attention.layer_norm_epsilon", "attention.sliding_window_pattern", "pooling_type",
               "tensor_data_layout", "vocab_size"});
  keys.expect_no_others();
}

void DecoderSettings::check_context(int context) const {
  check(window == 0 || context <= window,
        "sliding-window attention is not supported: {}.attention.sliding_window is {}, below the "
        "context of {}",
        architecture, window, context);
}

void check_vocabulary(const Tokenizer& tokenizer, const ModelConfig& config) {
  check(tokenizer.size() == config.vocabulary,
        "the tokenizer's vocabulary has {} tokens, but the model's has {}", tokenizer.size(),
        config.vocabulary);
}

}  // namespace packdot
