#include "families/family.h"

namespace packdot {

Family qwen3_family() {
  return {.model_type = "qwen3",
          .architecture = "qwen3",
          .import =
              [](HfConfig& config) {
                config.read_decoder({.context = 32768, .head_size = 128});
                config.read_switched_window(28);
                config.read_attention_biases();
                config.fields.ignore({"mlp_bias"});
              },
          .describe =
              [](SpecReader& model) {
                AttentionSpec attention = model.attention(RopePairing::Halves);
                attention.qk_norm = true;
                model.repeat({attention, model.mlp()});
              }};
}

}  // namespace packdot
