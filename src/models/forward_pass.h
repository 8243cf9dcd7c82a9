#pragma once

#include "packdot/model_spec.h"
#include "runtime/program_builder.h"
#include "runtime/single_pass_cache.h"

namespace packdot {

/// What an attention block asks of the cache.
struct AttentionCall {
  int layer;
  const AttentionSpec& spec;
  QkNormRope rope;  ///< without positions
  Tensor v;
  Tensor y;  ///< absent if only the keys and values are wanted
};

/// For a caller whose sequence starts and ends in this pass.
inline void attend_in_one_pass(ProgramBuilder& builder, const SinglePassCache& cache,
                               const Tensor& positions, AttentionCall call) {
  call.rope.positions = positions;
  builder.add(call.rope);
  cache.attend(call.rope.q, call.rope.k, call.v, call.y,
               {.causal = true, .scale = call.spec.scale, .window = call.spec.window},
               builder.ops());
}

/// What differs among the callers of a Network: the tokens, the cache, and which results they want.
class ForwardPass {
 public:
  virtual ~ForwardPass() = default;

  /// Adds the rotation, the append and the attention.
  virtual void attend(ProgramBuilder& builder, AttentionCall call) = 0;
  /// Adds the op, which lacks its sequences and their states.
  virtual void recur(ProgramBuilder& builder, int layer, DeltaNet op) = 0;
  virtual void after_layer(ProgramBuilder& /*builder*/, int /*layer*/, const Tensor& /*x*/) {}

  Tensor ids;
  /// After its attention, the last layer matters only to the rows whose results are wanted. These
  /// are all, or those in `picks` if it is present, or none.
  Tensor picks;
  bool wants_results = true;
};

}  // namespace packdot
