#pragma once

#include "models/blocks/attention.h"
#include "models/blocks/connection.h"
#include "models/blocks/delta_net.h"
#include "models/blocks/experts.h"
#include "models/blocks/latent_attention.h"
#include "models/blocks/layer_inputs.h"
#include "models/blocks/mlp.h"
#include "models/blocks/ngrams.h"

namespace packdot {

/// The first half of a layer.
struct MixerHalf {
  using Block = std::variant<AttentionBlock, LatentAttentionBlock, DeltaNetBlock>;

  /// What lies between its two steps, with a row for each token.
  struct Mixed {
    Tensor heads;  ///< absent unless they were wanted
    Tensor gates;  ///< as in Connection::Input
  };

  MixerHalf(WeightLoader& loader, int layer);

  Mixed mix(ProgramBuilder& builder, ForwardPass& pass, const Tensor& residual, bool wanted) const;
  void add_output(ProgramBuilder& builder, const Mixed& mixed, const Tensor& residual) const;

  std::optional<NgramBlock> ngrams;
  Connection connection;
  Block block;
};

/// The second half. It has an MLP, experts, or both.
struct FeedForwardHalf {
  /// `most_tokens` is that of a pass.
  FeedForwardHalf(WeightLoader& loader, int layer, int64_t most_tokens);

  /// `inputs` are those of LayerInputs, if the model has them.
  void add(ProgramBuilder& builder, const Tensor& residual, const Tensor& inputs) const;

  Connection connection;
  std::optional<MlpBlock> mlp;
  std::optional<ExpertsBlock> experts;
  std::optional<LayerInputBlock> input;
};

}  // namespace packdot
