#pragma once

#include "models/weight_loader.h"

namespace packdot {

/// The norms and the RoPE of some heads of q and k, on a device.
class HeadRope {
 public:
  /// Either may be empty.
  struct Norms {
    std::vector<float> q;
    std::vector<float> k;
  };

  HeadRope() = default;
  /// The first `heads` of `stored` are those of q and k. If only some of their channels turn, that
  /// needs the norms, and reorders their rows.
  HeadRope(WeightLoader& loader, const RopeSpec& spec, int head_size, int heads,
           StoredProjection& stored, Norms norms);

  /// Without positions.
  QkNormRope op(const Tensor& q, const Tensor& k) const {
    return {q, k, {}, frequencies_, magnitude_, pairing_, {q_norm_, eps_}, {k_norm_, eps_}};
  }

 private:
  Buffer frequencies_;  ///< with zeros for the channels that do not turn
  float magnitude_ = 1;
  RopePairing pairing_ = {};
  Buffer q_norm_;
  Buffer k_norm_;
  float eps_ = 0;
};

}  // namespace packdot
