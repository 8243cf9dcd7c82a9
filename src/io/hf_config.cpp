#include "io/hf_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>

#include "core/check.h"
#include "core/names.h"
#include "io/architectures.h"
#include "io/input_file.h"
#include "io/json_fields.h"
#include "io/json_file.h"
#include "packdot/rope.h"

namespace packdot {
namespace {

using Json = nlohmann::json;

void set_count(HfConfig& config, const char* key, int64_t value) {
  config.metadata.set(config.architecture + "." + key, static_cast<uint32_t>(value));
}

void set_real(HfConfig& config, const char* key, double value) {
  config.metadata.set(config.architecture + "." + key, static_cast<float>(value));
}

void set_text(HfConfig& config, const char* key, const std::string& value) {
  config.metadata.set(config.architecture + "." + key, value);
}

HfConfig read_sizes(const Fields& fields) {
  HfConfig config{fields.text("model_type")};
  const bool llama = config.architecture == "llama";
  const bool qwen2 = config.architecture == "qwen2";
  const bool qwen3 = config.architecture == "qwen3";
  check_architecture(config.architecture);
  config.layers = fields.count("num_hidden_layers");
  config.width = fields.count("hidden_size");
  config.ffn_width = fields.count("intermediate_size");
  config.heads = fields.count("num_attention_heads");
  config.kv_heads = fields.count("num_key_value_heads", config.heads);
  config.head_size = fields.count("head_dim", qwen3 ? 128 : config.width / config.heads);
  check(config.head_size % 2 == 0 && config.head_size <= 1024,
        "head_dim must be even and at most 1024, not {}", config.head_size);
  config.vocabulary = fields.count("vocab_size");
  config.context = fields.count("max_position_embeddings", llama ? 2048 : 32768);
  config.tied = fields.flag("tie_word_embeddings", false);
  config.output_bias = fields.flag("attention_bias", false) && !qwen2;
  config.qkv_bias = qwen2 || config.output_bias;
  config.ffn_bias = fields.flag("mlp_bias", false) && llama;
  return config;
}

void refuse_unsupported(const Fields& fields) {
  if (const Json* quantization = fields.find("quantization_config")) {
    fail(
        "weights with a quantization_config ({}) are not supported: use the float model or a GGUF "
        "file",
        Fields(*quantization).text("quant_method", "no quant_method"));
  }
  const std::string activation = fields.text("hidden_act", "silu");
  check(activation == "silu" || activation == "swish", "hidden_act {} is not supported, only silu",
        activation);

  check(fields.flag("is_causal", true),
        "attention that sees later tokens (is_causal) is not supported");
  const Json* code = fields.find("auto_map");
  check(code == nullptr || !code->contains("AutoModelForCausalLM"),
        "a model with code of its own (auto_map) is not supported");
}

/// A window that spans the trained context changes nothing, unless a longer one is asked for.
void read_window(const Fields& fields, HfConfig& config) {
  const bool switched_on = fields.flag("use_sliding_window", false);
  const bool some_layers = fields.count("max_window_layers", 28, 0) < config.layers;
  bool sliding = config.architecture == "llama" || (switched_on && some_layers);
  if (const Json* types = fields.find("layer_types")) {
    sliding = false;
    for (const Json& type : *types) {
      check(type == "full_attention" || type == "sliding_attention",
            "layer_types holds {}, which is not supported", type.dump());
      sliding = sliding || type == "sliding_attention";
    }
  }
  const bool stated = fields.find("sliding_window") != nullptr;
  if (!sliding || !stated) return;
  const int64_t window = fields.count("sliding_window", {}, 0);
  check(window >= config.context, "sliding-window attention (sliding_window) is not supported");
  set_count(config, "attention.sliding_window", window);
}

void read_yarn(const Fields& rope, int64_t original_context, HfConfig& config) {
  const double factor = rope.positive(
      "factor", static_cast<double>(config.context) / static_cast<double>(original_context));
  check(factor >= 1, "a YaRN factor of {} is not supported, only 1 and above", factor);
  // transformers' key replaces the magnitude of the rotation, and that of YaRN's authors scales it.
  const double usual = 1 + 0.1 * std::log(factor);
  const double gain =
      rope.positive("attention_factor", usual) / usual * rope.positive("attn_factor", 1);
  if (std::abs(gain - 1) > 1e-6) set_real(config, "rope.scaling.attn_factor", gain);
  if (rope.find("yarn_attn_factor") != nullptr) {
    set_real(config, "rope.scaling.yarn_attn_factor", rope.positive("yarn_attn_factor"));
  }
  rope.expect("extrapolation_factor", 1);
  rope.expect("beta_fast", 32);
  rope.expect("beta_slow", 1);
  rope.expect("mscale", 1);
  check(rope.flag("truncate", true), "YaRN without truncate is not supported");
  set_text(config, "rope.scaling.type", "yarn");
  set_real(config, "rope.scaling.factor", factor);
  set_count(config, "rope.scaling.original_context_length", original_context);
}

/// transformers 4 has rope_theta beside rope_scaling; version 5 has all in rope_parameters.
void read_rope(const Fields& fields, HfConfig& config) {
  const Json none = Json::object();
  const Json* settings = fields.find("rope_scaling");
  if (settings == nullptr || settings->empty()) settings = fields.find("rope_parameters");
  if (settings == nullptr) settings = &none;
  check(settings->is_object() && std::none_of(settings->begin(), settings->end(),
                                              [](const Json& value) { return value.is_object(); }),
        "rope_scaling or rope_parameters must be one object for all layers");
  const Fields rope(*settings);
  fields.expect("partial_rotary_factor", 1);
  rope.expect("partial_rotary_factor", 1);

  // A hand-added rope_scaling must not hide the base that version 5 wrote.
  const Json* parameters = fields.find("rope_parameters");
  const double base = rope.positive(
      "rope_theta", Fields(parameters != nullptr ? *parameters : none)
                        .positive("rope_theta", fields.positive("rope_theta", 10000)));
  set_real(config, "rope.freq_base", base);
  set_count(config, "rope.dimension_count", config.head_size);

  const char* const original_key = "original_max_position_embeddings";
  const int64_t original = fields.count(original_key, rope.count(original_key, config.context));
  const std::string type = rope.text("rope_type", rope.text("type", "default"));
  if (type == "llama3") {
    config.rope_freqs = llama3_divisors(static_cast<int>(config.head_size), base,
                                        {rope.positive("factor"), rope.positive("low_freq_factor"),
                                         rope.positive("high_freq_factor"), original});
  } else if (type == "yarn") {
    read_yarn(rope, original, config);
  } else if (type == "linear") {
    set_text(config, "rope.scaling.type", type);
    set_real(config, "rope.scaling.factor", rope.positive("factor"));
  } else {
    check(type == "default", "the RoPE type {} is not supported, only linear, llama3 and yarn",
          type);
  }
  for (const std::string& key : rope.unread()) {
    check(key == "finetuned" || key == "factor", "the RoPE setting {:.100} is not supported", key);
  }
}

/// Trainers and servers leave keys of every kind in config.json, so a list of the harmless ones
/// would never end. These are what the settings of a forward pass are named after.
bool may_change_the_result(const std::string& key) {
  constexpr std::array kComputing = {
      "activation", "alibi", "attention", "attn",     "bias",  "bidirectional", "causal",
      "clamp",      "clip",  "expert",    "hadamard", "logit", "moe",           "multiplier",
      "mup",        "norm",  "prism",     "quant",    "qk",    "residual",      "rope",
      "rotary",     "scal",  "sink",      "softcap",  "window"};
  constexpr std::array kHarmless = {"dropout",
                                    "pdrop",
                                    "implementation",
                                    "flash",
                                    "output_attentions",
                                    "logits_to_keep",
                                    "init",
                                    "grad",
                                    "loss",
                                    "train",
                                    "vision",
                                    "image",
                                    "mm_",
                                    "dual_chunk",
                                    "layer_norm_eps",
                                    "unsloth"};
  const std::string name = lower_case(key);
  const auto in_name = [&](const char* word) { return name.find(word) != std::string::npos; };
  return std::ranges::any_of(kComputing, in_name) && std::ranges::none_of(kHarmless, in_name);
}

void refuse_unread(const Fields& fields) {
  for (const std::string& key : fields.unread()) {
    const Json* value = fields.find(key.c_str());
    const bool off = value == nullptr || *value == false || *value == 0 || value->empty();
    check(off || !may_change_the_result(key), "the setting {:.100} is not supported", key);
  }
}

HfConfig read_config(const Fields& fields) {
  HfConfig config = read_sizes(fields);
  refuse_unsupported(fields);
  config.metadata.set("general.architecture", config.architecture);
  set_count(config, "block_count", config.layers);
  set_count(config, "context_length", config.context);
  set_count(config, "embedding_length", config.width);
  set_count(config, "feed_forward_length", config.ffn_width);
  set_count(config, "vocab_size", config.vocabulary);
  set_count(config, "attention.head_count", config.heads);
  set_count(config, "attention.head_count_kv", config.kv_heads);
  set_count(config, "attention.key_length", config.head_size);
  set_count(config, "attention.value_length", config.head_size);
  set_real(config, "attention.layer_norm_rms_epsilon", fields.positive("rms_norm_eps", 1e-6));
  read_window(fields, config);
  read_rope(fields, config);
  refuse_unread(fields);
  config.source_name = fields.find("_name_or_path") != nullptr ? fields.text("_name_or_path") : "";
  return config;
}

}  // namespace

HfConfig read_hf_config(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "config.json";
  check(is_present(path),
        "{} has no config.json: give a Hugging Face model's folder, or a GGUF file itself",
        folder.string());
  const Json json = read_json_file(path);
  return about(path.string(), [&] { return read_config(Fields(json)); });
}

}  // namespace packdot
