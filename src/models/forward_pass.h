#pragma once

#include "core/check.h"
#include "packdot/model_spec.h"
#include "runtime/program_builder.h"
#include "runtime/single_pass_cache.h"

namespace packdot {

/// What an attention block asks of the cache.
struct AttentionCall {
  int layer;
  const AttentionSpec& spec;
  QkNormRope rope;  ///< without positions; k and v are absent if the layer reads another's cache
  Tensor v;
  Tensor y;  ///< absent if only the keys and values are wanted
  Norm value_norm;
  Tensor sinks;
  QkNormRope index;  ///< the heads of the layer's index, if ForwardPass::needs_index
};

/// For a caller whose sequence starts and ends in this pass.
inline void attend_in_one_pass(ProgramBuilder& builder, const SinglePassCache& cache,
                               const Tensor& positions, AttentionCall call) {
  const IndexSpec& index = call.spec.index;
  check(index.heads == 0 || positions.cols <= index.budget(),
        "without its index, this model takes at most {} tokens at a time", index.budget());
  call.rope.positions = positions;
  if (call.value_norm.weight) builder.add(RmsNorm{call.v, call.v, call.value_norm});
  builder.add(call.rope);
  cache.attend(
      call.rope.q, call.rope.k, call.v, call.y,
      {.causal = true, .scale = call.spec.scale, .window = call.spec.window, .sinks = call.sinks},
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
  /// Likewise.
  virtual void convolve(ProgramBuilder& /*builder*/, CausalConvolution /*op*/) {
    fail("this pass has no state for a table of n-grams");
  }
  /// Whether the layer's own index can leave anything out.
  virtual bool needs_index(int /*layer*/) const { return false; }
  /// As ProgramBuilder::move_to, for its indices and the ops that it adds.
  virtual void move_to(size_t /*member*/) {}
  virtual void after_layer(ProgramBuilder& /*builder*/, int /*layer*/, const Tensor& /*x*/) {}

  Tensor ids;
  Tensor ngrams;  ///< each token's rows of that table, if the model has one
  /// Once the last layer has filled its cache, the rest matters only to the rows whose results are
  /// wanted. These are all, or those in `picks` if it is present, or none.
  Tensor picks;
  Tensor adapters;         ///< as ProgramBuilder's, for all rows
  Tensor result_adapters;  ///< and for those whose results are wanted
  bool wants_results = true;
  /// Whether `attend` takes just the picked rows from a layer that reads another's cache.
  bool attends_to_picks = false;
};

}  // namespace packdot
