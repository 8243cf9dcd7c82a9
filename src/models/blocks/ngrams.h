#pragma once

#include "models/forward_pass.h"
#include "models/weight_loader.h"

namespace packdot {

/// Adds a token's rows of the NgramTable to the streams, as far as they match each.
class NgramBlock {
 public:
  NgramBlock(WeightLoader& loader, int layer);

  void add(ProgramBuilder& builder, ForwardPass& pass, const Tensor& streams) const;

 private:
  int streams_;
  int dilation_;
  Projection keys_and_value_;
  Buffer key_norm_;
  Buffer query_norm_;
  Buffer convolution_norm_;
  Buffer taps_;
};

}  // namespace packdot
