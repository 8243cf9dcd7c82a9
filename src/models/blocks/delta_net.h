#pragma once

#include "models/forward_pass.h"
#include "models/weight_loader.h"

namespace packdot {

class DeltaNetBlock {
 public:
  DeltaNetBlock(WeightLoader& loader, int layer, const DeltaNetSpec& spec);

  /// Returns the heads' outputs if they are `wanted`, and otherwise only advances the state.
  Tensor mix(ProgramBuilder& builder, ForwardPass& pass, const Tensor& x, bool wanted) const;
  /// Adds their projection to x.
  void add_output(ProgramBuilder& builder, const Tensor& mixed, const Tensor& x) const {
    output_.add(builder, mixed, x, Projection::Ending::Added);
  }
  /// What that multiplies them by, besides the stored weights.
  float output_gain() const { return output_gain_; }

 private:
  float output_gain_;
  int layer_;
  DeltaNetSpec spec_;
  /// q, k, v and z, and then b and a: as one, unless only the first are rotated.
  std::vector<Projection> inputs_;
  Buffer taps_;
  Buffer rates_;
  Buffer a_bias_;
  Buffer norm_;
  Projection output_;
};

}  // namespace packdot
