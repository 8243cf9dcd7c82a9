#include <cmath>

#include "families/gemma.h"

namespace packdot {
namespace {

void import_gemma3(HfConfig& config) {
  const Fields& fields = config.fields;
  // transformers 4 has the global layers' scaling by itself.
  const Fields both = fields.object_or_empty("rope_parameters");
  const Fields global = fields.find("rope_scaling") != nullptr
                            ? fields.object("rope_scaling")
                            : both.object_or_empty("full_attention");
  const std::string type = global.text("rope_type", global.text("type", "default"));
  check(type == "default" || type == "linear",
        "the RoPE type {:.100} is not supported, only linear", type);
  if (type == "linear") {
    config.set("rope.scaling.type", type);
    config.set_real("rope.scaling.factor", global.positive("factor"));
  }
  import_gemma(config, global, both.object_or_empty("sliding_attention"));
  config.set_real("attention.scale", 1 / std::sqrt(fields.positive("query_pre_attn_scalar", 256)));
  config.centred_norms = true;
}

void describe_gemma3(SpecReader& model) {
  constexpr int kLayersOf27b = 62;
  ModelSpec& spec = model.spec;
  AttentionSpec attention = model.attention(RopePairing::Halves);
  attention.qk_norm = true;
  // llama.cpp's converter leaves the scale out, and only the 27B's is not the usual one.
  if (attention.scale == 0 && spec.layers == kLayersOf27b)
    attention.scale = std::sqrt(static_cast<float>(spec.heads) / static_cast<float>(spec.width));
  describe_gemma(model, attention.head_size, attention.head_size);
  const std::vector<bool> windowed = model.windowed_layers(kGemmaPeriod);
  for (const bool has_window : windowed) {
    attention.rope = has_window ? kWindowRope : kGlobalRope;
    spec.layer_specs.push_back({attention, model.mlp()});
  }
  model.place_window(windowed);
}

}  // namespace

Family gemma3_family() {
  return {.model_type = "gemma3",
          .architecture = "gemma3",
          .import = import_gemma3,
          .describe = describe_gemma3,
          .text_model_type = "gemma3_text",
          .defaults = R"({"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4,
                          "sliding_window": 4096, "tie_word_embeddings": true})"};
}

}  // namespace packdot
