#include "families/family.h"

namespace packdot {
namespace {

void import_granitemoe(HfConfig& config) {
  const Fields& fields = config.fields;
  config.read_decoder({.context = 2048});
  config.read_attention_biases();
  config.read_experts();
  config.set_real("attention.scale", fields.positive("attention_multiplier", 1));
  config.set_real("embedding_scale", fields.positive("embedding_multiplier", 1));
  config.set_real("residual_scale", fields.positive("residual_multiplier", 1));
  config.set_real("logit_scale", fields.positive("logits_scaling", 1));
  // As published, and as transformers 5 has them.
  config.aliases = {{TensorRole::Router, "block_sparse_moe.router.layer.weight"},
                    {TensorRole::ExpertGatesAndUps, "block_sparse_moe.input_linear.weight"},
                    {TensorRole::ExpertDowns, "block_sparse_moe.output_linear.weight"},
                    {TensorRole::Router, "block_sparse_moe.router.weight"},
                    {TensorRole::ExpertGatesAndUps, "block_sparse_moe.experts.gate_up_proj"},
                    {TensorRole::ExpertDowns, "block_sparse_moe.experts.down_proj"}};
}

void describe_granitemoe(SpecReader& model) {
  const Declarations& keys = model.keys;
  model.repeat({model.attention(RopePairing::Adjacent), model.experts("feed_forward_length")});
  model.spec.embedding_scale = keys.factor("embedding_scale");
  model.spec.residual_scale = keys.factor("residual_scale");
  model.spec.logit_scale = 1 / keys.factor("logit_scale");
  keys.expect_flag("rope.scaling.finetuned", true);  // to llama.cpp, false means no RoPE at all
}

}  // namespace

Family granitemoe_family() {
  return {.model_type = "granitemoe",
          .architecture = "granitemoe",
          .import = import_granitemoe,
          .describe = describe_granitemoe,
          .has_experts = true};
}

}  // namespace packdot
