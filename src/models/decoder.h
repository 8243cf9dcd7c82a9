#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "models/cached_pass.h"
#include "models/network.h"
#include "models/ngram_table.h"
#include "packdot/error.h"
#include "runtime/program_cache.h"

namespace packdot {

struct NotFinite : Error {
  NotFinite()
      : Error(
            "the logits are not finite: a key or a value is beyond the 65504 that the f16 KV cache "
            "holds, or the model's weights are corrupt") {}
};

/// Fills in the defaults, and refuses what is beyond the limits.
ModelOptions completed_options(ModelOptions options, const ModelSpec& spec, const Device& device);

/// A generous estimate of the activations, the logits and the workspace of the largest pass.
uint64_t pass_bytes(const ModelSpec& spec, const ModelOptions& options);

/// Runs a Network on its cache. It pads passes to the device's buckets, and replays a program for
/// each.
class Decoder {
 public:
  /// Takes options whose defaults are filled in. It asks for the `plan` when the weights have taken
  /// their memory. On a GPU they leave room for a pass and for `later_bytes`, if need be by staying
  /// on the host.
  Decoder(const Checkpoint& checkpoint, ModelSpec spec, const Device& device,
          const ModelOptions& options, uint64_t later_bytes,
          const std::function<CachePlan(const LayerSplit&)>& plan);

  const Device& device() const { return device_; }
  const ModelSpec& spec() const { return spec_; }
  size_t weight_bytes() const { return network_.nbytes(); }
  size_t mtp_step_bytes() const { return network_.mtp_step_bytes(); }
  const AdapterChoices& adapters() const { return adapters_; }
  const CacheGroups& cache() const { return cache_; }
  /// What the pieces of one pass may add up to.
  const PassSize& capacity() const { return capacity_; }

  /// The rows that so many single tokens take at the start of a pass with prompts. Without that
  /// room, they share the prompts' attention, whose tiles and splits suit them badly.
  int64_t rows_of_singles(int64_t count) const;

  std::vector<std::string> attention_kernels();
  double mean_chosen_experts() const {
    return network_.mean_chosen_experts(device_, latest_.tokens, latest_.predictions);
  }

  /// Queues a pass that caches the pieces' tokens. Its results last until the next one.
  void launch(std::span<const Piece> pieces, PassOutputs outputs, const Tensor& drawn = {});
  Tensor logits() const { return logits_.tensor().slice_rows(0, latest_.predictions); }
  Tensor likeliest() const { return choices_.tensor().slice_cols(0, latest_.predictions); }
  /// As Network::add_final_norm.
  Tensor hidden() const { return hidden_.tensor().slice_rows(0, latest_.predictions); }

  /// Records now what `launch` would for one short sequence with so many drafts.
  void prepare_to_verify(int64_t drafts);

  /// Both launch a pass, wait for it, and append the predictions to `out`.
  void run(std::span<const Piece> pieces, std::vector<float>& out);
  void run(std::span<const Piece> pieces, std::vector<Token>& out);

 private:
  Decoder(const Checkpoint& checkpoint, ModelSpec spec, const Device& device,
          const ModelOptions& options, uint64_t later_bytes,
          const std::function<CachePlan(const LayerSplit&)>& plan, const AdapterSet& adapters);

  bool is_step(const PassSize& size) const;
  int64_t table_width(int64_t longest) const;
  int64_t padded(int64_t count, int64_t most) const {
    return std::min(device_.batch_bucket(count), most);
  }
  PassPlan plan_for(std::span<const Piece> pieces, const PassSize& size, PassOutputs outputs) const;
  /// For a pass with drafts, of which one sequence has at most so many.
  PassPlan plan_to_verify(const PassSize& size, int64_t drafts, int64_t longest, bool fills) const;
  void copy_carried(std::span<const Piece> pieces, const Tensor& drawn) const;
  void upload_ngrams(std::span<const Piece> pieces, int64_t rows, const Tensor& drawn);
  std::vector<Leg> legs_for(const PassPlan& plan);

  Device device_;
  ModelSpec spec_;
  AdapterChoices adapters_;
  PassSize capacity_;
  LayerSplit split_;
  std::vector<Placement> placements_;  ///< for each member of the device
  Network network_;
  CacheGroups cache_;
  ProgramBuilder builder_;

  PassSize latest_;
  // Kept between passes for their memory.
  std::vector<Piece> padded_pieces_;
  std::vector<int32_t> host_indices_;
  std::vector<Buffer> indices_;  ///< on each member
  Buffer logits_;
  Buffer choices_;
  Buffer hidden_;
  std::optional<NgramTable> ngram_table_;
  Buffer ngrams_;
  ProgramCache<PassPlan> programs_;
};

}  // namespace packdot
