#pragma once

#include "models/blocks/block_output.h"

namespace packdot {

class MlpBlock : public BlockOutput {
 public:
  MlpBlock(WeightLoader& loader, int layer);

  void add(ProgramBuilder& builder, const Tensor& x, const Destination& to) const;
  /// The first half of that, before `add_output`.
  Tensor hidden(ProgramBuilder& builder, const Tensor& x) const;

 private:
  Activation activation_;
  Projection gate_up_;
};

}  // namespace packdot
