// The ops of a decoder's layer that do not depend on its cache.
#pragma once

#include <vector>

#include "models/decoder_weights.h"

namespace packdot {

/// The first rows of an F32 buffer, or of as many narrower elements.
inline Tensor view(const Tensor& buffer, int64_t rows, DType type = DType::F32) {
  return {buffer.memory, type, rows, buffer.cols};
}

/// Makes `op` add to its output.
inline Linear added(Linear op) {
  op.residual = op.y;
  return op;
}

inline Linear project(const DecoderSettings& settings, const Projection& projection,
                      const Tensor& x, const Tensor& y) {
  return {x, projection.weights, y, {projection.norm, settings.norm_eps}, projection.bias};
}

QkNormRope rope_of(const DecoderSettings& settings, const DecoderWeights& weights,
                   const DecoderLayer& layer, const Tensor& q, const Tensor& k,
                   const Tensor& positions);

/// The second half of each layer, and its memory.
class FeedForward {
 public:
  FeedForward(const Device& device, const DecoderSettings& settings, const DecoderWeights& weights,
              int64_t tokens);

  void add(const DecoderSettings& settings, const DecoderLayer& layer, const Tensor& x,
           std::vector<Op>& ops) const;

 private:
  Buffer gate_up_;  ///< only if some layer cannot fuse its SwiGLU
  Buffer hidden_;
};

}  // namespace packdot
