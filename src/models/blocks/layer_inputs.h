// Gemma's per-layer embeddings.
#pragma once

#include "models/weight_loader.h"

namespace packdot {

/// Makes every layer's input, from a second table and from the token's embedding.
class LayerInputs {
 public:
  explicit LayerInputs(WeightLoader& loader);

  /// Returns them side by side.
  Tensor add(ProgramBuilder& builder, const Tensor& ids, const Tensor& embedded) const;

 private:
  Projection table_;
  Projection projection_;
  Buffer norm_;
};

/// The end of a layer that has such an input.
class LayerInputBlock {
 public:
  LayerInputBlock(WeightLoader& loader, int layer);

  /// `inputs` are those of all layers.
  void add(ProgramBuilder& builder, const Tensor& x, const Tensor& inputs) const;

 private:
  int64_t layer_;
  Activation activation_;
  Projection gate_;
  Projection output_;
  Buffer norm_;
  float scale_;
};

}  // namespace packdot
