#pragma once

#include "models/weight_loader.h"
#include "runtime/program_builder.h"

namespace packdot {

class ExpertsBlock {
 public:
  /// `most_tokens` is that of a pass.
  ExpertsBlock(WeightLoader& loader, int layer, const ExpertsSpec& spec, int64_t most_tokens);

  void add(ProgramBuilder& builder, const Tensor& x) const;
  /// How many distinct experts the first `tokens` of the latest pass chose.
  int count_chosen(const Device& device, int64_t tokens) const;

 private:
  ExpertsSpec spec_;
  float scale_;
  Buffer router_;
  Projection gate_up_;
  Projection down_;
  Buffer chosen_;
};

}  // namespace packdot
