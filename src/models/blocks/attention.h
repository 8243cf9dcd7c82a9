#pragma once

#include "models/blocks/block_output.h"
#include "models/blocks/index.h"
#include "models/forward_pass.h"

namespace packdot {

class AttentionBlock : public BlockOutput {
 public:
  AttentionBlock(WeightLoader& loader, int layer, const AttentionSpec& spec);

  /// Returns the heads' outputs if they are `wanted`, and otherwise only fills the cache.
  Tensor mix(ProgramBuilder& builder, ForwardPass& pass, const Tensor& x, bool wanted) const;

 private:
  int layer_;
  AttentionSpec spec_;
  Projection qkv_;
  HeadRope rope_;
  Buffer value_norm_;
  Buffer sinks_;
  std::optional<IndexBlock> index_;
};

}  // namespace packdot
