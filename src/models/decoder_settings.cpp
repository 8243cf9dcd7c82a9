#include "models/decoder_settings.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "core/check.h"
#include "io/tokenizer_keys.h"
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

/// The keys that start with an architecture's name.
class Keys {
 public:
  Keys(const Metadata& metadata, std::string_view architecture)
      : metadata_(metadata), prefix_(std::string(architecture) + ".") {}

  int count(const char* key, int most, std::optional<int> fallback = {}) const {
    const int64_t value = required(key, metadata_.integer(prefix_ + key), fallback);
    check(value >= 1 && value <= most, "{}{} must be 1 to {}, not {}", prefix_, key, most, value);
    return static_cast<int>(value);
  }

  double real(const char* key, std::optional<double> fallback = {}) const {
    const double value = required(key, metadata_.real(prefix_ + key), fallback);
    check(value >= 0 && value <= std::numeric_limits<float>::max(),
          "{}{} must be finite and at least 0, not {}", prefix_, key, value);
    return value;
  }

  std::string text(const char* key, const char* fallback) const {
    return metadata_.text(prefix_ + key).value_or(fallback);
  }

  /// For a setting with one supported value.
  void expect(const char* key, double supported) const {
    const double value = metadata_.real(prefix_ + key).value_or(supported);
    check(value == supported, "{}{} is {}, but only {} is supported", prefix_, key, value,
          supported);
  }

 private:
  template <class T, class U>
  T required(const char* key, std::optional<T> value, std::optional<U> fallback) const {
    check(value || fallback, "the model's metadata has no {}{}", prefix_, key);
    return value ? *value : *fallback;
  }

  const Metadata& metadata_;
  std::string prefix_;
};

const Architecture& architecture_of(const Metadata& metadata) {
  const std::optional<std::string> name = metadata.text("general.architecture");
  check(name.has_value(), "the model's metadata has no general.architecture");
  const auto* found = std::ranges::find(kArchitectures, *name, &Architecture::name);
  check(found != std::end(kArchitectures),
        "the architecture '{}' is not supported, only llama, qwen2 and qwen3",
        name->substr(0, 100));
  return *found;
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

RopeSettings rope_of(const Keys& keys, const ModelConfig& config) {
  keys.expect("rope.dimension_count", config.head_size);
  keys.expect("rope.scaling.attn_factor", 1);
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
    keys.expect("rope.scaling.yarn_attn_factor", 1);
    keys.expect("rope.scaling.yarn_log_multiplier", 0);
  } else {
    check(type == "none", "the RoPE scaling '{}' is not supported, only none, linear and yarn",
          type.substr(0, 100));
  }
  return rope;
}

}  // namespace

DecoderSettings::DecoderSettings(const Checkpoint& checkpoint) {
  const Architecture& kind = architecture_of(checkpoint.metadata);
  architecture = kind.name;
  pairing = kind.pairing;
  qk_norm = kind.qk_norm;

  const Keys keys(checkpoint.metadata, architecture);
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
  vocabulary = vocabulary_of(checkpoint);
}

void check_vocabulary(const Tokenizer& tokenizer, const ModelConfig& config) {
  check(tokenizer.size() == config.vocabulary,
        "the tokenizer's vocabulary has {} tokens, but the model's has {}", tokenizer.size(),
        config.vocabulary);
}

}  // namespace packdot
