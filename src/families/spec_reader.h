#pragma once

#include <string>

#include "families/declarations.h"
#include "packdot/model_spec.h"

namespace packdot {

/// Builds a spec from GGUF's usual keys. A family calls for the parts that it has, and reads any
/// keys of its own from `keys`.
struct SpecReader {
  /// Far above what real models need.
  static constexpr int kMostWidth = 1 << 20;

  /// Reads the sizes that every family has.
  SpecReader(const Metadata& metadata, const std::string& architecture);

  /// For a family whose block_count includes them. It comes before any layer is made.
  void set_draft_layers_aside();
  /// Also adds its RoPE to the spec. Only with norms on q and k may that be `partial`.
  AttentionSpec attention(RopePairing pairing, bool partial = false);
  /// From the keys under "rope.", for heads of this size. YaRN is `truncated` unless they say.
  RopeSettings rope(int head_size, bool partial = false, bool truncated = true) const;
  /// The heads of that layer's index, and its top_k as `chosen`.
  IndexSpec index(const AttentionSpec& attention) const;
  MlpSpec mlp();
  /// `width_key` names an expert's width.
  ExpertsSpec experts(std::string_view width_key);

  /// Sigmoid routing with a bias and an ungated shared expert, after leading_dense_block_count
  /// layers with an MLP, as DeepSeek-V3 has it. The layers must have been made.
  void add_sigmoid_experts();
  /// Beside the others. Its share is 1 unless it is `gated`.
  static void add_shared_expert(ExpertsSpec& experts, int width, bool gated);
  /// Which layers have the sliding window. Without a list, all but every `period`-th do.
  std::vector<bool> windowed_layers(int period) const;
  /// Gives it to those layers, which must have been made.
  void place_window(const std::vector<bool>& windowed);

  /// Makes every layer this one, but for the sliding window. Unless a list of flags says which
  /// layers have that, `all_windowed` tells whether all do or whether it is unknown.
  void repeat(const LayerSpec& layer, bool all_windowed = false);

  Declarations keys;
  ModelSpec spec;
};

}  // namespace packdot
