#pragma once

#include <cstddef>
#include <vector>

#include "models/decoder_settings.h"
#include "packdot/device.h"

namespace packdot {

/// The constant operands of a Linear. The norm and the bias may be absent.
struct Projection {
  Buffer norm;
  Matrix weights;
  Buffer bias;
};

struct DecoderLayer {
  Projection qkv;
  Buffer q_norm;
  Buffer k_norm;
  Projection output;
  Projection gate_up;
  Projection down;
};

struct DecoderWeights {
  Matrix embedding;
  std::vector<DecoderLayer> layers;
  Projection head;  ///< may share the embedding's memory
  Buffer rope_frequencies;
  float rope_magnitude = 1.0F;
  size_t nbytes = 0;
};

/// The name, shape and type of every tensor.
void check_decoder_weights(const Checkpoint& checkpoint, const DecoderSettings& settings);
/// Checks them before it reads any matrix.
DecoderWeights load_decoder_weights(const Checkpoint& checkpoint, const DecoderSettings& settings,
                                    const Device& device);

RopeTable decoder_rope(const Checkpoint& checkpoint, const DecoderSettings& settings);

}  // namespace packdot
