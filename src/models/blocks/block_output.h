#pragma once

#include "models/weight_loader.h"

namespace packdot {

/// The last product of a block.
class BlockOutput {
 public:
  void add_output(ProgramBuilder& builder, const Tensor& hidden, const Destination& to) const {
    output_.add(builder, hidden, to);
  }
  /// What it multiplies by, besides the stored weights.
  float output_gain() const { return output_gain_; }

 protected:
  Projection output_;
  float output_gain_ = 1;
};

}  // namespace packdot
