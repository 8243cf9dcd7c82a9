#include <cmath>

#include "families/family.h"
#include "ops/op.h"

namespace packdot {
namespace {

void import_glm(HfConfig& config) {
  const Fields& fields = config.fields;
  const int64_t rotated = fields.count("qk_rope_head_dim", 64);
  const int64_t rank = fields.count("kv_lora_rank", 512);
  config.read_decoder({.context = 202752, .head_size = rotated});
  check(fields.flag("rope_interleave", true), "RoPE without rope_interleave is not supported");
  check(fields.count("num_key_value_heads") == fields.count("num_attention_heads"),
        "num_key_value_heads must equal num_attention_heads");
  fields.expect("head_dim", static_cast<double>(rotated));
  fields.ignore({"qk_head_dim"});
  config.set_count("attention.head_count_kv", 1);
  config.set_count("attention.key_length", rank + rotated);
  config.set_count("attention.value_length", rank);
  config.set_count("attention.key_length_mla", fields.count("qk_nope_head_dim", 192) + rotated);
  config.set_count("attention.value_length_mla", fields.count("v_head_dim", 256));
  config.set_count("attention.kv_lora_rank", rank);
  config.set_count("attention.q_lora_rank", fields.count("q_lora_rank"));

  config.read_sigmoid_experts(fields.count("first_k_dense_replace", 1, 0), 1.8);
  config.set_count("expert_count", fields.count("n_routed_experts", 64));
  config.set_count("expert_used_count", fields.count("num_experts_per_tok", 4));
  config.set_count("expert_shared_count", fields.count("n_shared_experts", 1));
  config.set_count("expert_feed_forward_length", fields.count("moe_intermediate_size", 1536));
  config.renames = {{".shared_experts.", ".shared_expert."}};
  // The layer for multi-token prediction follows the others.
  if (fields.count("num_nextn_predict_layers", 0, 0) > 0)
    config.skipped = {fmt::format("model.layers.{}.", fields.count("num_hidden_layers"))};
}

void describe_glm(SpecReader& model) {
  constexpr float kLatentEps = 1e-6F;  // in transformers, whatever the other norms have
  const Declarations& keys = model.keys;
  ModelSpec& spec = model.spec;
  model.set_draft_layers_aside();
  spec.heads = keys.count("attention.head_count", kMostHeads);
  spec.kv_heads = keys.count("attention.head_count_kv", 1);
  spec.head_size = keys.count("attention.key_length", kMaxHeadSize);
  const int rank = keys.count("attention.kv_lora_rank", spec.head_size - 1);
  const int rotated = spec.head_size - rank;
  const int key_size = keys.count("attention.key_length_mla", kMaxHeadSize);
  check(rank % 2 == 0 && key_size > rotated,
        "the latent must have an even size, and a key more channels than those that turn");
  keys.expect("attention.value_length", rank);
  spec.ropes = {{model.rope(rotated), RopePairing::Adjacent}};
  check(rope_table(spec.ropes.front().settings).magnitude == 1,
        "latent attention with YaRN is not supported");
  const AttentionSpec attention = {
      .heads = spec.heads,
      .kv_heads = 1,
      .head_size = spec.head_size,
      .scale = 1 / std::sqrt(static_cast<float>(key_size)),
      .latent =
          LatentSpec{.query_rank = keys.count("attention.q_lora_rank", SpecReader::kMostWidth),
                     .rank = rank,
                     .plain_size = key_size - rotated,
                     .value_size = keys.count("attention.value_length_mla", kMaxHeadSize),
                     .norm_eps = kLatentEps}};
  spec.layer_specs.assign(spec.layers, {attention});
  model.add_sigmoid_experts();
}

}  // namespace

Family glm4_moe_lite_family() {
  return {.model_type = "glm4_moe_lite",
          .architecture = "deepseek2",
          .import = import_glm,
          .describe = describe_glm,
          .has_experts = true,
          .defaults = R"({"rms_norm_eps": 1e-5, "q_lora_rank": 768})"};
}

}  // namespace packdot
