#include "families/family.h"

namespace packdot {

Family llama_family() {
  return {.model_type = "llama",
          .architecture = "llama",
          .import =
              [](HfConfig& config) {
                config.read_decoder({.context = 2048});
                config.read_attention_biases();
                config.read_mlp_biases();
                config.refuse_window();
              },
          .describe =
              [](SpecReader& model) {
                // A window is Mistral's, and so in every layer.
                model.repeat({model.attention(RopePairing::Adjacent), model.mlp()}, true);
              }};
}

}  // namespace packdot
