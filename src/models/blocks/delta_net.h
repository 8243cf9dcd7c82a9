#pragma once

#include "models/blocks/block_output.h"
#include "models/forward_pass.h"

namespace packdot {

class DeltaNetBlock : public BlockOutput {
 public:
  DeltaNetBlock(WeightLoader& loader, int layer, const DeltaNetSpec& spec);

  /// Returns the heads' outputs if they are `wanted`, and otherwise only advances the state.
  Tensor mix(ProgramBuilder& builder, ForwardPass& pass, const Tensor& x, bool wanted) const;

 private:
  int layer_;
  DeltaNetSpec spec_;
  /// q, k, v and z, and then b and a: as one, unless only the first are rotated.
  std::vector<Projection> inputs_;
  Buffer taps_;
  Buffer rates_;
  Buffer a_bias_;
  Buffer norm_;
};

}  // namespace packdot
