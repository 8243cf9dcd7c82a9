#include "families/hf_config.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/check.h"
#include "core/names.h"
#include "families/family.h"
#include "ops/activation.h"
#include "ops/op.h"
#include "packdot/rope.h"

namespace packdot {
namespace {

using Json = nlohmann::json;

/// A family with another activation has read it.
void refuse_activation(const Fields& fields) {
  if (std::ranges::count(fields.unread(), "hidden_act") == 0) return;
  const std::string activation = fields.text("hidden_act", "silu");
  check(activation == "silu" || activation == "swish", "hidden_act {} is not supported, only silu",
        activation);
}

void refuse_unsupported(const Fields& fields) {
  check(fields.flag("is_causal", true),
        "attention that sees later tokens (is_causal) is not supported");
  const Json* code = fields.find("auto_map");
  check(code == nullptr || !code->contains("AutoModelForCausalLM"),
        "a model with code of its own (auto_map) is not supported");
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
                                    "output_router_logits",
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

/// The settings of a model that also takes pictures, with those of its text lifted out.
Json with_text_config(Json json) {
  const Fields outer(json);
  const std::string type = outer.text("model_type");
  if (family_of_model_type(type).text_model_type.empty() || outer.find("text_config") == nullptr)
    return json;
  // Either may be the one that says so. A stored head that differs stays apart all the same.
  const bool tied = outer.object("text_config").flag("tie_word_embeddings", false) ||
                    outer.flag("tie_word_embeddings", false);
  const Json text = std::move(json["text_config"]);
  for (const auto& [key, value] : text.items()) {
    if (!value.is_null()) json[key] = value;
  }
  json["model_type"] = type;
  if (json.contains("tie_word_embeddings")) json["tie_word_embeddings"] = tied;
  return json;
}

Json with_defaults(Json json) {
  Json all = Json::parse(family_of_model_type(Fields(json).text("model_type")).defaults);
  all.update(json);
  return all;
}

}  // namespace

HfConfig::HfConfig(Json json)
    : source(std::make_unique<Json>(with_defaults(with_text_config(std::move(json))))),
      fields(*source) {
  const Family& family = family_of_model_type(fields.text("model_type"));
  architecture_ = family.architecture;
  metadata.set("general.architecture", architecture_);
  refuse_unsupported(fields);
  // MLX writes the first, and mostly the second too.
  for (const char* key : {"quantization", "quantization_config"}) {
    if (const Json* found = fields.find(key); found != nullptr && quantization == nullptr)
      quantization = found;
  }
  family.import(*this);
  refuse_activation(fields);
  refuse_unread(fields);
  source_name = fields.text("_name_or_path", "");
}

void HfConfig::read_decoder(const HfDefaults& defaults) {
  layers_ = fields.count("num_hidden_layers");
  check_count("num_hidden_layers", layers_, kMostLayers);
  const int64_t width = fields.count("hidden_size");
  const int64_t heads = fields.count("num_attention_heads");
  const int64_t head_size =
      fields.count("head_dim", defaults.head_size > 0 ? defaults.head_size : width / heads);
  check(head_size % 2 == 0 && head_size <= kMaxHeadSize,
        "head_dim must be even and at most {}, not {}", kMaxHeadSize, head_size);
  vocabulary = fields.count("vocab_size");
  context_ = fields.count("max_position_embeddings", defaults.context);
  tied = fields.flag("tie_word_embeddings", false);
  set_count("block_count", layers_);
  set_count("context_length", context_);
  set_count("embedding_length", width);
  if (fields.find("intermediate_size") != nullptr ||
      fields.find("moe_intermediate_size") == nullptr)
    set_count("feed_forward_length", fields.count("intermediate_size"));
  set_count("vocab_size", vocabulary);
  set_count("attention.head_count", heads);
  set_count("attention.head_count_kv", fields.count("num_key_value_heads", heads));
  set_count("attention.key_length", head_size);
  set_count("attention.value_length", head_size);
  set_real("attention.layer_norm_rms_epsilon", fields.positive("rms_norm_eps", 1e-6));
  if (!defaults.own_rope) read_rope(head_size, defaults.rotated);
}

void HfConfig::read_experts() {
  // transformers takes either name.
  const bool local = fields.find("num_experts") == nullptr;
  set_count("expert_count", fields.count(local ? "num_local_experts" : "num_experts"));
  set_count("expert_used_count", fields.count("num_experts_per_tok"));
}

void HfConfig::read_sigmoid_experts(int64_t dense, double usual_scale) {
  if (fields.find("mlp_layer_types") != nullptr) {
    const Json& types = fields.list("mlp_layer_types");
    dense = std::count(types.begin(), types.end(), "dense");
    check(std::ssize(types) == layers_ &&
              std::count(types.begin() + dense, types.end(), "sparse") == layers_ - dense,
          "mlp_layer_types must list each layer, and the dense ones first");
  }
  const std::string scoring = fields.text("scoring_func", "sigmoid");
  check(scoring == "sigmoid", "scoring_func {:.100} is not supported, only sigmoid", scoring);
  fields.expect("n_group", 1);
  fields.expect("topk_group", 1);
  set_count("leading_dense_block_count", dense);
  set_count("expert_gating_func", 2);
  set_real("expert_weights_scale", fields.positive("routed_scaling_factor", usual_scale));
  set("expert_weights_norm", fields.flag("norm_topk_prob", true));
}

void HfConfig::read_clamped_activation() const {
  const ActivationTerms terms(Activation::Clamped);
  fields.expect("swiglu_alpha", terms.linear);
  fields.expect("swiglu_limit", terms.limit);
  fields.ignore({"hidden_act"});  // as transformers does
}

void HfConfig::refuse_dense_layers() const {
  fields.expect("decoder_sparse_step", 1);
  const Json* dense = fields.find("mlp_only_layers");
  check(dense == nullptr || dense->empty(),
        "layers without experts (mlp_only_layers) are not supported");
}

void HfConfig::write_rope_sections() {
  constexpr size_t kAxes = 4;
  rope_sections_.resize(kAxes);
  set("rope.dimension_sections", rope_sections_);
}

void HfConfig::read_attention_biases() {
  using enum TensorRole;
  if (fields.flag("attention_bias", false)) biased.insert({Query, Key, Value, AttentionOutput});
}

void HfConfig::read_mlp_biases() {
  using enum TensorRole;
  if (fields.flag("mlp_bias", false)) biased.insert({Gate, Up, Down});
}

std::vector<bool> HfConfig::windowed_layers(int64_t first) const {
  std::vector<bool> windowed;
  if (fields.find("layer_types") == nullptr) {
    for (int64_t i = 0; i < layers_; ++i) windowed.push_back(i >= first);
    return windowed;
  }
  for (const Json& type : fields.list("layer_types")) {
    check(type == "full_attention" || type == "sliding_attention",
          "layer_types holds {}, which is not supported", type.dump());
    windowed.push_back(type == "sliding_attention");
  }
  return windowed;
}

void HfConfig::read_window(int64_t first, int64_t fallback) {
  set_window(windowed_layers(first), fallback);
}

std::vector<bool> HfConfig::read_periodic_window(int64_t period) {
  std::vector<bool> windowed = windowed_layers(0);
  for (int64_t i = period - 1; fields.find("layer_types") == nullptr && i < layers_; i += period)
    windowed[i] = false;
  check(std::ssize(windowed) == layers_, "layer_types has {} entries for {} layers",
        windowed.size(), layers_);
  check(!fields.is_null("sliding_window") || std::ranges::count(windowed, true) == 0,
        "some layers have sliding_attention, but sliding_window is null");
  fields.ignore({"sliding_window"});
  set_window(windowed, {});
  return windowed;
}

void HfConfig::set_window(const std::vector<bool>& windowed, std::optional<int64_t> fallback) {
  if (fields.is_null("sliding_window") || std::ranges::count(windowed, true) == 0) return;
  check(std::ssize(windowed) == layers_, "layer_types has {} entries for {} layers",
        windowed.size(), layers_);
  set_count("attention.sliding_window", fields.count("sliding_window", fallback));
  set("attention.sliding_window_pattern", windowed);
}

void HfConfig::read_switched_window(int64_t first_by_default) {
  constexpr int64_t kUsualWindow = 4096;
  const int64_t first = fields.count("max_window_layers", first_by_default, 0);
  if (fields.flag("use_sliding_window", false)) return read_window(first, kUsualWindow);
  fields.ignore({"sliding_window"});
  check(std::ranges::count(windowed_layers(layers_), true) == 0,
        "layer_types has sliding_attention, but use_sliding_window is off");
}

void HfConfig::refuse_window() {
  fields.ignore({"use_sliding_window", "max_window_layers"});
  const bool some = std::ranges::count(windowed_layers(0), true) > 0;
  if (fields.find("sliding_window") == nullptr || !some) return;
  const int64_t window = fields.count("sliding_window", {}, 0);
  check(window >= context_,
        "sliding_window is not supported in a {} model, where transformers applies it only in "
        "generation",
        architecture_);
  set_count("attention.sliding_window", window);
}

void HfConfig::read_yarn(const Fields& rope, int64_t original_context) {
  const double factor = rope.positive(
      "factor", static_cast<double>(context_) / static_cast<double>(original_context));
  check(factor >= 1, "a YaRN factor of {} is not supported, only 1 and above", factor);
  // transformers' key replaces the magnitude of the rotation, and that of YaRN's authors scales it.
  const double usual = 1 + 0.1 * std::log(factor);
  const double gain =
      rope.positive("attention_factor", usual) / usual * rope.positive("attn_factor", 1);
  if (std::abs(gain - 1) > 1e-6) set_real("rope.scaling.attn_factor", gain);
  if (rope.find("yarn_attn_factor") != nullptr) {
    set_real("rope.scaling.yarn_attn_factor", rope.positive("yarn_attn_factor"));
  }
  rope.expect("extrapolation_factor", 1);
  rope.expect("beta_fast", 32);
  rope.expect("beta_slow", 1);
  rope.expect("mscale", 1);
  if (!rope.flag("truncate", true)) set("rope.scaling.yarn_truncate", false);
  set("rope.scaling.type", std::string("yarn"));
  set_real("rope.scaling.factor", factor);
  set_count("rope.scaling.original_context_length", original_context);
}

/// transformers 4 has rope_theta beside rope_scaling; version 5 has all in rope_parameters.
void HfConfig::read_rope(int64_t head_size, double rotated) {
  const Json none = Json::object();
  const Json* settings = fields.find("rope_scaling");
  if (settings == nullptr || settings->empty()) settings = fields.find("rope_parameters");
  if (settings == nullptr) settings = &none;
  check(settings->is_object() && std::none_of(settings->begin(), settings->end(),
                                              [](const Json& value) { return value.is_object(); }),
        "rope_scaling or rope_parameters must be one object for all layers");
  const Fields rope(*settings);

  // A hand-added rope_scaling must not hide the base that version 5 wrote.
  const Json* parameters = fields.find("rope_parameters");
  const Fields written(parameters != nullptr ? *parameters : none);
  const auto setting = [&](const char* key, double fallback) {
    return rope.positive(key, written.positive(key, fields.positive(key, fallback)));
  };
  const double base = setting("rope_theta", 10000);
  set_real("rope.freq_base", base);
  const char* const partial_key = "partial_rotary_factor";
  if (rotated == 0) {
    fields.expect(partial_key, 1);
    rope.expect(partial_key, 1);
  } else {
    rotated = setting(partial_key, rotated);
    check(rotated <= 1, "{} cannot be {}", partial_key, rotated);
    head_size = static_cast<int64_t>(static_cast<double>(head_size) * rotated);
    rope.ignore({"mrope_interleaved"});
    if (rope.find("mrope_section") != nullptr) {
      rope_sections_.clear();
      for (const Json& pairs : rope.list("mrope_section")) {
        check(pairs.is_number_unsigned() && pairs <= kMaxHeadSize,
              "mrope_section must hold counts of pairs");
        rope_sections_.push_back(pairs.get<int32_t>());
      }
    }
  }
  set_count("rope.dimension_count", head_size);

  const char* const original_key = "original_max_position_embeddings";
  const int64_t original = fields.count(original_key, rope.count(original_key, context_));
  const std::string type = rope.text("rope_type", rope.text("type", "default"));
  if (type == "llama3") {
    rope_freqs = llama3_divisors(static_cast<int>(head_size), base,
                                 {rope.positive("factor"), rope.positive("low_freq_factor"),
                                  rope.positive("high_freq_factor"), original});
  } else if (type == "yarn") {
    read_yarn(rope, original);
  } else if (type == "linear") {
    set("rope.scaling.type", type);
    set_real("rope.scaling.factor", rope.positive("factor"));
  } else {
    check(type == "default", "the RoPE type {} is not supported, only linear, llama3 and yarn",
          type);
  }
  for (const std::string& key : rope.unread()) {
    check(key == "finetuned" || key == "factor", "the RoPE setting {:.100} is not supported", key);
  }
}

}  // namespace packdot
