#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "models/draft/mtp_head.h"
#include "models/layer.h"

namespace packdot {

/// A ModelSpec's weights on a device, and the one loop over its layers.
class Network {
 public:
  /// `spec` is the checkpoint's, and `most` bounds the padded rows of a pass. Without a `split` and
  /// its `placements`, all goes to the device itself.
  static Network load(const Checkpoint& checkpoint, const ModelSpec& spec, const Device& device,
                      const PassSize& most, const LayerSplit* split = nullptr,
                      std::span<Placement> placements = {}, const AdapterSet* adapters = nullptr);

  size_t nbytes() const { return nbytes_; }
  /// What a step of the MTP head reads, with the output head.
  size_t mtp_step_bytes() const { return mtp_step_bytes_; }
  /// Null unless the spec has one.
  MtpHead* mtp() { return mtp_.get(); }

  /// Returns the wanted rows of the residual stream, or the mean of its streams.
  Tensor add_layers(ProgramBuilder& builder, ForwardPass& pass) const;
  /// The same, but it also keeps up the MTP head, for which no row of the last layer is left out.
  Tensor add_layers_and_mtp(ProgramBuilder& builder, CachedPass& pass) const;
  void add_head(ProgramBuilder& builder, const Tensor& x, const Tensor& logits) const;
  /// What the head would multiply: the model's last hidden states, times its scale of the logits.
  void add_final_norm(ProgramBuilder& builder, const Tensor& x, const Tensor& y) const;

  /// The mean of ExpertsBlock::count_chosen over the layers. Some saw only `results` rows.
  double mean_chosen_experts(const Device& device, int64_t tokens, int64_t results) const;

 private:
  struct Layer {
    size_t member;
    MixerHalf mixer;
    FeedForwardHalf feed_forward;
  };

  Network(WeightLoader& loader, const PassSize& most, const LayerSplit* split);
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
  std::unique_ptr<MtpHead> mtp_;
  size_t mtp_step_bytes_ = 0;
  size_t nbytes_;
};

}  // namespace packdot
