#pragma once

#include <variant>
#include <vector>

#include "models/layer.h"

namespace packdot {

/// A ModelSpec's weights on a device, and the one loop over its layers.
class Network {
 public:
  /// `spec` is the checkpoint's, and `most_tokens` that of a pass.
  static Network load(const Checkpoint& checkpoint, const ModelSpec& spec, const Device& device,
                      int64_t most_tokens);

  size_t nbytes() const { return nbytes_; }

  /// Returns the wanted rows of the residual stream, or the mean of its streams.
  Tensor add_layers(ProgramBuilder& builder, ForwardPass& pass) const;
  void add_head(ProgramBuilder& builder, const Tensor& x, const Tensor& logits) const;
  /// What the head would multiply: the model's last hidden states, times its scale of the logits.
  void add_final_norm(ProgramBuilder& builder, const Tensor& x, const Tensor& y) const;

  /// The mean of ExpertsBlock::count_chosen over the layers. Some saw only `results` rows.
  double mean_chosen_experts(const Device& device, int64_t tokens, int64_t results) const;

 private:
  struct Layer {
    MixerHalf mixer;
    FeedForwardHalf feed_forward;
  };

  Network(WeightLoader& loader, int64_t most_tokens);
  void load_head(WeightLoader& loader);
  Tensor embed(ProgramBuilder& builder, const Tensor& ids) const;

  Projection embedding_;
  float embedding_scale_;
  int streams_;
  std::optional<LayerInputs> layer_inputs_;
  std::vector<Layer> layers_;
  int last_caching_ = 0;  ///< the last layer with a cache of its own
  Connection ending_;
  float logit_cap_;
  Projection head_;  ///< may share the embedding's memory
  size_t nbytes_;
};

}  // namespace packdot
