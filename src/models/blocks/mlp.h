#pragma once

#include "models/weight_loader.h"
#include "runtime/program_builder.h"

namespace packdot {

class MlpBlock {
 public:
  MlpBlock(WeightLoader& loader, int layer);

  void add(ProgramBuilder& builder, const Tensor& x) const;
  /// The two halves of that, as the mixers have them.
  Tensor hidden(ProgramBuilder& builder, const Tensor& x) const;
  void add_output(ProgramBuilder& builder, const Tensor& hidden, const Tensor& x) const {
    down_.add(builder, hidden, x, Projection::Ending::Added);
  }
  /// What that multiplies them by, besides the stored weights.
  float output_gain() const { return output_gain_; }

 private:
  float output_gain_;
  Projection gate_up_;
  Projection down_;
};

}  // namespace packdot
