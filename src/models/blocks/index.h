#pragma once

#include "models/blocks/head_rope.h"

namespace packdot {

/// The heads of an attention layer's own index.
class IndexBlock {
 public:
  IndexBlock(WeightLoader& loader, int layer, const IndexSpec& spec, const RopeSpec& rope);

  /// Adds their projection, and returns what is left to do to them.
  QkNormRope project(ProgramBuilder& builder, const Tensor& x) const;

 private:
  int64_t head_size_;
  float raw_scale_ = 1;  ///< of keys that are cached before their norm
  Projection heads_;
  HeadRope rope_;
};

}  // namespace packdot
