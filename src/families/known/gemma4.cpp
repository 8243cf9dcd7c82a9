#include <array>
#include <charconv>

#include "families/gemma.h"
#include "ops/op.h"

namespace packdot {
namespace {

struct Heads {
  int64_t size;
  int64_t kv_heads;

  bool operator==(const Heads&) const = default;
};

/// transformers 5 lists them layer by layer, and the published folders have two keys.
Heads global_heads(const Fields& fields, const std::vector<bool>& windowed, const Heads& usual) {
  const bool k_is_v = fields.flag("attention_k_eq_v", false);
  const int64_t stated = fields.count("num_global_key_value_heads", usual.kv_heads);
  const Heads keyed = {fields.count("global_head_dim", 512), k_is_v ? stated : usual.kv_heads};
  const nlohmann::json* listed = fields.find("per_layer_config");
  if (listed == nullptr) return keyed;
  std::vector<Heads> all(windowed.size(), usual);
  for (const auto& [name, settings] : listed->items()) {
    size_t layer = all.size();
    std::from_chars(name.data(), name.data() + name.size(), layer);
    check(layer < all.size(), "per_layer_config names the layer '{:.100}'", name);
    const Fields own(settings);
    all[layer] = {own.count("head_dim", usual.size),
                  own.count("num_key_value_heads", usual.kv_heads)};
    check(own.unread().empty(), "per_layer_config may have only head_dim and num_key_value_heads");
  }
  for (size_t i = 0; i < all.size(); ++i) {
    check(all[i] == (windowed[i] ? usual : all.back()),
          "per_layer_config must treat all global layers alike, and no others");
  }
  return all.back();
}

/// Only the first pairs turn, at the frequencies that they have in a whole head.
std::vector<float> proportional_divisors(double share, double factor, int64_t head_size) {
  constexpr float kStill = 1e30F;
  check(share <= 1, "partial_rotary_factor cannot be {}", share);
  check_count("the head size of the global layers", head_size, kMaxHeadSize);
  std::vector<float> divisors(head_size / 2, kStill);
  std::fill_n(divisors.begin(), static_cast<int64_t>(share * static_cast<double>(head_size)) / 2,
              factor);
  return divisors;
}

void import_gemma4(HfConfig& config) {
  const Fields& fields = config.fields;
  const Fields ropes = fields.object_or_empty("rope_parameters");
  const Fields rope = ropes.object_or_empty("full_attention");
  const bool stated = rope.find("rope_type") != nullptr;
  check(!stated || rope.text("rope_type") == "proportional",
        "the RoPE of the global layers must have the type proportional");
  const double share = rope.positive("partial_rotary_factor", stated ? 1 : 0.25);
  const double factor = rope.positive("factor", 1);
  const std::vector<bool> windowed =
      import_gemma(config, rope, ropes.object_or_empty("sliding_attention"));
  check(!windowed.back(), "the last of layer_types must be full_attention");
  check(fields.text("use_bidirectional_attention", "vision") == "vision",
        "attention that sees later tokens (use_bidirectional_attention) is not supported");

  const Heads usual = {fields.count("head_dim", 256), fields.count("num_key_value_heads")};
  const Heads global = global_heads(fields, windowed, usual);
  config.rope_freqs = proportional_divisors(share, factor, global.size);
  for (const std::string key :
       {"attention.key_length", "attention.value_length", "rope.dimension_count"}) {
    config.set_count(key.c_str(), global.size);
    config.set_count((key + "_swa").c_str(), usual.size);
  }
  const int64_t shared = fields.count("num_kv_shared_layers", 0, 0);
  const int64_t width = fields.count("intermediate_size");
  const bool doubles = fields.flag("use_double_wide_mlp", false);
  std::vector<uint32_t> kv_heads, widths;
  for (const bool has_window : windowed) {
    kv_heads.push_back((has_window ? usual : global).kv_heads);
    widths.push_back(doubles && widths.size() + shared >= windowed.size() ? 2 * width : width);
  }
  config.set("attention.head_count_kv", kv_heads);
  config.set("feed_forward_length", widths);
  config.set_count("attention.shared_kv_layers", shared);
  config.set_count("embedding_length_per_layer_input",
                   fields.count("hidden_size_per_layer_input", 0, 0));

  fields.ignore(
      {"num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size"});
  if (!fields.flag("enable_moe_block", false)) return;
  config.set_count("expert_count", fields.count("num_experts"));
  config.set_count("expert_used_count", fields.count("top_k_experts"));
  config.set_count("expert_feed_forward_length", fields.count("moe_intermediate_size"));
}

/// Each of the last layers reads the cache of the last other layer of its kind.
void share_caches(ModelSpec& spec, double shared) {
  std::array sources = {-1, -1};
  for (int i = 0; i < spec.layers; ++i) {
    auto& own = std::get<AttentionSpec>(spec.layer_specs[i].mixer);
    if (i < spec.layers - shared) {
      sources[own.rope] = i;
      continue;
    }
    own.cache_of = sources[own.rope];
    check(own.cache_of >= 0, "layer {} has no keys of its own, and no earlier layer is of its kind",
          i);
    own.kv_heads = std::get<AttentionSpec>(spec.layer_specs[own.cache_of].mixer).kv_heads;
  }
}

void describe_gemma4(SpecReader& model) {
  using enum TensorRole;
  const Declarations& keys = model.keys;
  ModelSpec& spec = model.spec;
  spec.heads = keys.count("attention.head_count", kMostHeads);
  spec.head_size = keys.count("attention.key_length", kMaxHeadSize);
  const int window_size = keys.count("attention.key_length_swa", kMaxHeadSize);
  keys.expect("attention.value_length", spec.head_size);
  keys.expect("attention.value_length_swa", window_size);
  describe_gemma(model, spec.head_size, window_size);

  const std::vector<bool> windowed = model.windowed_layers(kGemmaPeriod);
  const std::vector<int> kv_heads = keys.counts("attention.head_count_kv", spec.layers, kMostHeads);
  const std::vector<int> widths =
      keys.counts("feed_forward_length", spec.layers, SpecReader::kMostWidth);
  spec.kv_heads = kv_heads.back();
  spec.ffn_width = widths.front();
  for (int i = 0; i < spec.layers; ++i) {
    check(spec.heads % kv_heads[i] == 0,
          "the model's {} heads are not a multiple of its {} KV heads", spec.heads, kv_heads[i]);
    spec.layer_specs.push_back(
        {AttentionSpec{.heads = spec.heads,
                       .kv_heads = kv_heads[i],
                       .head_size = windowed[i] ? window_size : spec.head_size,
                       .scale = 1,
                       .qk_norm = true,
                       .rope = windowed[i] ? kWindowRope : kGlobalRope,
                       .value_norm = true},
         MlpSpec{widths[i]}});
    if (keys.real("expert_count", 0) == 0) continue;
    ExpertsSpec experts = model.experts("expert_feed_forward_length");
    experts.mlp_width = widths[i];
    spec.layer_specs.back().feed_forward = experts;
  }
  model.place_window(windowed);
  share_caches(spec, keys.real("attention.shared_kv_layers", 0));
  spec.layer_scales = spec.needs_rope_divisors = true;
  if (keys.real("embedding_length_per_layer_input", 0) > 0)
    spec.layer_input_width = keys.count("embedding_length_per_layer_input", SpecReader::kMostWidth);
  spec.hf_names.insert({{Router, "router.proj"},
                        {ExpertGates, "experts.gate_proj"},
                        {ExpertUps, "experts.up_proj"},
                        {ExpertGatesAndUps, "experts.gate_up_proj"},
                        {ExpertDowns, "experts.down_proj"}});
}

}  // namespace

Family gemma4_family() {
  return {.model_type = "gemma4",
          .architecture = "gemma4",
          .import = import_gemma4,
          .describe = describe_gemma4,
          .has_experts = true,
          .text_model_type = "gemma4_text",
          .defaults = R"({"vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4,
                          "sliding_window": 512, "hidden_size_per_layer_input": 256,
                          "tie_word_embeddings": true})"};
}

}  // namespace packdot
