#include "families/family.h"

namespace packdot {

Family qwen2_family() {
  return {.model_type = "qwen2",
          .architecture = "qwen2",
          .import =
              [](HfConfig& config) {
                config.read_decoder({.context = 32768});
                config.read_switched_window(28);
                config.biased = {TensorRole::Query, TensorRole::Key, TensorRole::Value};
                config.fields.ignore({"attention_bias", "mlp_bias"});
              },
          .describe =
              [](SpecReader& model) {
                model.repeat({model.attention(RopePairing::Halves), model.mlp()});
              }};
}

}  // namespace packdot
