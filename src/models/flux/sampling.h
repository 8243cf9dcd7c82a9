#pragma once

#include <vector>

#include "models/flux/plan.h"
#include "models/flux/transformer.h"
#include "runtime/program_cache.h"

namespace packdot::flux {

/// A transformer at one size, with the programs and the buffers that a run of steps needs.
class Sampling {
 public:
  Sampling(const Device& device, const DenoiserConfig& config, const TransformerWeights& weights,
           JointLayout layout);

  const Transformer& transformer() const { return transformer_; }

  /// Allocates and records all that `run` will need.
  void prepare(const Plan& plan);
  /// Takes the transformer's latent through every step, and waits for it. `empty` is absent without
  /// guidance.
  void run(const Plan& plan, const DenoiseOptions& options, const Tensor& text, const Tensor& empty,
           DenoiseReport& report);
  /// Queues one evaluation.
  void evaluate(const Pass& pass, const Tensor& text, float time);

 private:
  /// The evaluations with and without the prompt have a tail each.
  Pass pass_of(const Plan& plan, const Step& step, bool unguided);
  const Program& program(const Pass& pass);
  void update(const Plan& plan, const Step& step, const DenoiseOptions& options) const;

  Device device_;
  Transformer transformer_;
  ProgramCache<Pass> programs_;
  Buffer previous_;  ///< predictions
  Buffer unguided_;
  std::array<Buffer, 2> tails_;
};

}  // namespace packdot::flux
