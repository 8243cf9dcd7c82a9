#pragma once

#include "models/blocks/block_output.h"
#include "models/forward_pass.h"

namespace packdot {

/// Multi-head latent attention in its absorbed form: each head's query is taken into the space of
/// the latent, and its result out of it, so no key or value of a head is ever made.
class LatentAttentionBlock : public BlockOutput {
 public:
  LatentAttentionBlock(WeightLoader& loader, int layer, const AttentionSpec& spec,
                       const LatentSpec& latent);

  /// As AttentionBlock::mix.
  Tensor mix(ProgramBuilder& builder, ForwardPass& pass, const Tensor& x, bool wanted) const;

 private:
  Tensor absorbed_queries(ProgramBuilder& builder, const Tensor& narrow) const;

  int layer_;
  AttentionSpec spec_;
  LatentSpec latent_;
  Projection down_;  ///< the queries' latent, that of the keys and values, and the rotated key
  Projection query_up_;
  Buffer latent_norm_;
  float rotated_scale_;  ///< of the key, in the cache
  Matrix key_up_;
  Matrix value_up_;
  Buffer frequencies_;
};

}  // namespace packdot
