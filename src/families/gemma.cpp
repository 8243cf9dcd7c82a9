#include "families/gemma.h"

#include <cmath>

namespace packdot {

std::vector<bool> import_gemma(HfConfig& config, const Fields& global_rope,
                               const Fields& window_rope) {
  const Fields& fields = config.fields;
  config.read_decoder({.context = 131072, .head_size = 256, .own_rope = true});
  config.read_attention_biases();
  const std::string activation = fields.text("hidden_activation", "gelu_pytorch_tanh");
  check(activation == "gelu_pytorch_tanh",
        "hidden_activation {:.100} is not supported, only gelu_pytorch_tanh", activation);
  fields.ignore({"hidden_act", "_sliding_window_pattern", "rope_parameters"});
  if (fields.find("final_logit_softcapping") != nullptr)
    config.set_real("final_logit_softcapping", fields.positive("final_logit_softcapping"));

  config.set_real("rope.freq_base",
                  global_rope.positive("rope_theta", fields.positive("rope_theta", 1e6)));
  config.set_real("rope.freq_base_swa",
                  window_rope.positive("rope_theta", fields.positive("rope_local_base_freq", 1e4)));
  check(window_rope.text("rope_type", "default") == "default",
        "the RoPE of the layers with a window must have the type default");
  for (const Fields* rope : {&global_rope, &window_rope}) {
    const std::vector<std::string> unread = rope->unread();
    if (!unread.empty()) fail("the RoPE setting {:.100} is not supported", unread.front());
  }

  for (const char* part : {"vision_tower.", "audio_tower.", "multi_modal_projector.",
                           "embed_vision.", "embed_audio.", "vision_embedder."}) {
    config.skipped.insert(config.skipped.end(), {part, std::string("model.") + part});
  }
  return config.read_periodic_window(fields.count("sliding_window_pattern", kGemmaPeriod));
}

void describe_gemma(SpecReader& model, int global_size, int window_size) {
  const Declarations& keys = model.keys;
  ModelSpec& spec = model.spec;
  keys.expect("rope.dimension_count_swa", window_size);
  spec.ropes = {{model.rope(global_size)},
                {{.head_size = window_size, .base = keys.real("rope.freq_base_swa", 1e4)}}};
  spec.embedding_scale = std::sqrt(static_cast<float>(spec.width));
  spec.activation = Activation::GeluTanh;
  spec.logit_cap = static_cast<float>(keys.real("final_logit_softcapping", 0));
  spec.post_norms = true;
  spec.hf_names[TensorRole::FeedForwardNorm] = "pre_feedforward_layernorm";
}

}  // namespace packdot
