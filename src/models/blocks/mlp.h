#pragma once

#include "models/weight_loader.h"
#include "runtime/program_builder.h"

namespace packdot {

class MlpBlock {
 public:
  MlpBlock(WeightLoader& loader, int layer);

  void add(ProgramBuilder& builder, const Tensor& x) const;

 private:
  Projection gate_up_;
  Projection down_;
};

}  // namespace packdot
