#include "families/family.h"

namespace packdot {
namespace {

void import_qwen3moe(HfConfig& config) {
  const Fields& fields = config.fields;
  config.read_decoder({.context = 32768});
  config.read_attention_biases();
  config.read_experts();
  config.set_count("expert_feed_forward_length", fields.count("moe_intermediate_size", 768));
  if (!fields.flag("norm_topk_prob", false)) config.set("expert_weights_norm", false);

  // Unlike in Qwen3, the switch serves every layer.
  fields.ignore({"max_window_layers", "sliding_window"});
  if (fields.flag("use_sliding_window", false)) config.read_window(0, 4096);
  config.refuse_dense_layers();
}

void describe_qwen3moe(SpecReader& model) {
  AttentionSpec attention = model.attention(RopePairing::Halves);
  attention.qk_norm = true;
  model.repeat({attention, model.experts("expert_feed_forward_length")});
}

}  // namespace

Family qwen3moe_family() {
  return {.model_type = "qwen3_moe",
          .architecture = "qwen3moe",
          .import = import_qwen3moe,
          .describe = describe_qwen3moe,
          .has_experts = true};
}

}  // namespace packdot
