#pragma once

#include <optional>

#include "models/blocks/expert_stack.h"

namespace packdot {

class ExpertsBlock {
 public:
  /// `most_tokens` is that of a pass.
  ExpertsBlock(WeightLoader& loader, int layer, const ExpertsSpec& spec, int64_t most_tokens);

  void add(ProgramBuilder& builder, const Tensor& x, const Destination& to) const;
  /// The choice that `add` makes, as an op that is yet to be added.
  Route route(ProgramBuilder& builder, const Tensor& x) const;
  /// How many distinct experts the first `tokens` of the latest pass chose.
  int count_chosen(const Device& device, int64_t tokens) const;

 private:
  void load_router(WeightLoader& loader, int layer);
  int listed() const { return spec_.chosen + (spec_.shared_width > 0 ? 1 : 0); }

  ExpertsSpec spec_;
  float scale_;
  Activation activation_;
  Buffer router_;
  Buffer router_norm_;
  Buffer router_bias_;
  Buffer choice_bias_;
  Buffer expert_scales_;
  float eps_;
  Buffer norm_;
  std::optional<ExpertStack> routed_;
  /// A shared expert is the last of those, unless its width or its formats differ.
  std::optional<ExpertStack> shared_;
  Buffer zeros_;
  Buffer chosen_;
};

}  // namespace packdot
