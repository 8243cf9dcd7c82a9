#pragma once

#include <array>
#include <string>
#include <vector>

#include "packdot/denoiser.h"

namespace packdot::flux {

/// A matrix, and how activations meet it.
struct Layer {
  Matrix weights;
  Activations activations = Activations::Fastest;
  int rotation = 0;
  DType input = DType::F32;  ///< for activations that only this layer reads

  Linear operator()(const Tensor& x, const Tensor& y, const Modulation& modulation = {}) const {
    return {.x = x,
            .weights = weights,
            .y = y,
            .modulation = modulation,
            .activations = activations,
            .rotation = rotation};
  }
};

/// A single block, or one stream of a double block.
struct BlockWeights {
  Layer qkv;
  float value_scale = 1;  ///< `qkv` makes values so many times their size, to fit f16
  Buffer q_norm;
  Buffer k_norm;
  Layer attention_output;  ///< absent in a single block, where `output` reads the attention too
  Layer mlp;
  Layer output;
};

/// Indexes what a double block has two of.
enum Stream : uint8_t { kText, kImage };

struct TransformerWeights {
  Layer image_input;
  Layer text_input;
  Layer time_input;
  Layer time_output;
  std::array<Layer, 2> double_modulation;
  Layer single_modulation;
  Layer final_modulation;
  std::vector<std::array<BlockWeights, 2>> double_blocks;
  std::vector<BlockWeights> single_blocks;
  Layer output;

  DType qkv_type = DType::F32;
  size_t nbytes = 0;
  std::string text_input_identity;  ///< covers its weights and their quantisation
};

/// The checkpoint has passed transformer_config.
TransformerWeights load_transformer(const Checkpoint& checkpoint, const DenoiserConfig& config,
                                    const Device& device, const DenoiserOptions& options);

}  // namespace packdot::flux
