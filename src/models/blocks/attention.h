#pragma once

#include "models/forward_pass.h"
#include "models/weight_loader.h"

namespace packdot {

/// A RopeTable on a device.
struct LoadedRope {
  LoadedRope(WeightLoader& loader, const RopeSpec& spec);

  int rotated;         ///< channels of a head
  Buffer frequencies;  ///< with zeros for the others
  float magnitude;
  RopePairing pairing;
};

class AttentionBlock {
 public:
  AttentionBlock(WeightLoader& loader, int layer, const AttentionSpec& spec, LoadedRope rope);

  /// Returns the heads' outputs if they are `wanted`, and otherwise only fills the cache.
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
  AttentionSpec spec_;
  LoadedRope rope_;
  Projection qkv_;
  Buffer q_norm_;
  Buffer k_norm_;
  Projection output_;
};

}  // namespace packdot
