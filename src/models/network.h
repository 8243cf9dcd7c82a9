#pragma once

#include <variant>
#include <vector>

#include "models/blocks/attention.h"
#include "models/blocks/delta_net.h"
#include "models/blocks/experts.h"
#include "models/blocks/mlp.h"

namespace packdot {

/// A ModelSpec's weights on a device, and the one loop over its layers.
class Network {
 public:
  /// `spec` is the checkpoint's, and `most_tokens` that of a pass.
  static Network load(const Checkpoint& checkpoint, const ModelSpec& spec, const Device& device,
                      int64_t most_tokens);

  size_t nbytes() const { return nbytes_; }

  /// Returns the wanted rows of the residual stream.
  Tensor add_layers(ProgramBuilder& builder, ForwardPass& pass) const;
  void add_head(ProgramBuilder& builder, const Tensor& x, const Tensor& logits) const {
    head_.add(builder, x, logits);
  }
  /// What the head would multiply: the model's last hidden states, times its scale of the logits.
  void add_final_norm(ProgramBuilder& builder, const Tensor& x, const Tensor& y) const {
    builder.add(RmsNorm{x, y, {head_.norm, head_.eps}});
  }

  /// The mean of ExpertsBlock::count_chosen over the layers. The last one saw only `results` rows.
  double mean_chosen_experts(const Device& device, int64_t tokens, int64_t results) const;

 private:
  struct Layer {
    std::variant<AttentionBlock, DeltaNetBlock> mixer;
    std::variant<MlpBlock, ExpertsBlock> feed_forward;
  };

  Network(WeightLoader& loader, int64_t most_tokens);
  void load_head(WeightLoader& loader);

  Projection embedding_;
  float embedding_scale_;
  std::vector<Layer> layers_;
  Projection head_;  ///< may share the embedding's memory
  size_t nbytes_;
};

}  // namespace packdot
