#include "families/family.h"

namespace packdot {
namespace {

void import_gpt_oss(HfConfig& config) {
  const Fields& fields = config.fields;
  config.read_decoder({.context = 131072, .head_size = 64});
  config.read_experts();
  config.read_periodic_window(2);
  config.read_clamped_activation();
  check(fields.flag("attention_bias", true),
        "attention without its biases (attention_bias) is not supported");
  check(config.metadata.find("gpt-oss.rope.scaling.type") != nullptr,
        "config.json must state the RoPE's scaling, in rope_scaling or rope_parameters");
  // Here llama.cpp's converter has long left the key out for false.
  if (config.metadata.find("gpt-oss.rope.scaling.yarn_truncate") == nullptr)
    config.set("rope.scaling.yarn_truncate", true);
  fields.ignore({"experts_per_token"});
  config.set_count("expert_feed_forward_length", fields.count("intermediate_size"));
  config.interleaved_experts = true;
}

void describe_gpt_oss(SpecReader& model) {
  using enum TensorRole;
  ModelSpec& spec = model.spec;
  AttentionSpec attention = model.attention(RopePairing::Halves);
  attention.sinks = true;
  spec.ropes.back().settings = model.rope(attention.head_size, false, false);
  model.keys.expect("rope.freq_base_swa", spec.ropes.back().settings.base);
  spec.layer_specs.assign(spec.layers, {attention, model.experts("expert_feed_forward_length")});
  model.place_window(model.windowed_layers(2));
  spec.activation = Activation::Clamped;
  spec.feed_forward_norm = PostAttentionNorm;
  spec.biased = {Query,  Key,         Value,     QueryKeyValue,     AttentionOutput,
                 Router, ExpertGates, ExpertUps, ExpertGatesAndUps, ExpertDowns};
  spec.hf_names[Router] = "mlp.router";
}

}  // namespace

Family gpt_oss_family() {
  return {.model_type = "gpt_oss",
          .architecture = "gpt-oss",
          .import = import_gpt_oss,
          .describe = describe_gpt_oss,
          .has_experts = true,
          .defaults = R"({"rope_theta": 150000, "rms_norm_eps": 1e-5, "sliding_window": 128})"};
}

}  // namespace packdot
