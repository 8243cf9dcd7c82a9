// What a language model computes and which tensors it has, apart from any device.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "packdot/checkpoint.h"
#include "packdot/export.h"
#include "packdot/ops.h"
#include "packdot/rope.h"

namespace packdot {

struct ModelConfig {
  std::string architecture;  ///< as in GGUF: "llama" (Mistral too), "qwen3moe", ...
  int layers = 0;
  int width = 0;
  int ffn_width = 0;  ///< of one expert, if there are experts
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int vocabulary = 0;
  int trained_context = 0;
  float norm_eps = 0.0F;
  int experts = 0;  ///< in a layer
  int chosen_experts = 0;
  int sliding_window = 0;    ///< of the layers that have one
  int recurrent_layers = 0;  ///< those with DeltaNet in place of attention
};

// clang-format off
enum class TensorRole : uint8_t {
  Embedding, OutputNorm, Head,
  AttentionNorm, Query, Key, Value, QueryKeyValue, QueryNorm, KeyNorm, AttentionOutput,
  OutputGate, DeltaInputs, GroupedDeltaInputs, Beta, Alpha, BetaAlpha, GroupedBetaAlpha,
  Convolution, DecayRates, AlphaBias, DeltaNorm, DeltaOutput,
  FeedForwardNorm, PostAttentionNorm, Gate, Up, Down,
  Router, ExpertGates, ExpertUps, ExpertGatesAndUps, ExpertDowns,
  SharedRouter, SharedGate, SharedUp, SharedDown,
};
// clang-format on

/// Grouped-query attention (GQA) with RoPE, which may turn only the first channels of a head.
struct AttentionSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int window = 0;  ///< these two as in Attention
  float scale = 0;
  bool qk_norm = false;
  int rope = 0;  ///< its place in ModelSpec::ropes
  /// In the projection of q, each head is followed by the logits of a SigmoidGate on its output.
  bool gated = false;
  bool fused = false;  ///< one tensor has q, k and v

  int64_t q_width() const { return int64_t{heads} * head_size; }
  int64_t q_rows() const { return (gated ? 2 : 1) * q_width(); }
  int64_t kv_width() const { return int64_t{kv_heads} * head_size; }
};

/// How a file stores projections of the same input.
enum class Fusion : uint8_t {
  Apart,
  Stacked,
  ByKeyHead,  ///< in one tensor, with all the rows of a key head together
};

/// Gated DeltaNet, as in its op.
struct DeltaNetSpec {
  int heads = 0;
  int key_heads = 0;
  int head_size = 0;
  HeadOrder order = HeadOrder::Grouped;
  Fusion inputs = Fusion::Apart;  ///< of qkv and z
  Fusion gates = Fusion::Apart;   ///< of b and a

  int64_t key_width() const { return int64_t{key_heads} * head_size; }
  int64_t value_width() const { return int64_t{heads} * head_size; }
  int64_t qkv_width() const { return 2 * key_width() + value_width(); }
};

/// A SwiGLU network.
struct MlpSpec {
  int width = 0;
};

/// A mixture of them, as in Route and Experts.
struct ExpertsSpec {
  int count = 0;
  int chosen = 0;
  int width = 0;
  Scoring scoring = Scoring::Softmax;
  bool normalize = true;
  bool fused = false;    ///< one tensor has each expert's gate and then its up
  int shared_width = 0;  ///< of the expert that Route::shared adds; 0: there is none
};

using FeedForwardSpec = std::variant<MlpSpec, ExpertsSpec>;

/// Each half normalises the residual stream, and adds its result to it.
struct LayerSpec {
  std::variant<AttentionSpec, DeltaNetSpec> mixer;
  FeedForwardSpec feed_forward;
};

struct RopeSpec {
  RopeSettings settings;
  RopePairing pairing = RopePairing::Halves;
};

/// Weights that take a rotated input, as in Linear, or for the embedding as in Embed.
struct RotationSpec {
  int size = 0;
  std::set<std::string> tensors;
  std::map<int64_t, std::vector<float>> signs;  ///< for each width of input, if there are any
  bool tied = false;                            ///< the rotated embedding is also the output head
  bool grouped_outputs = false;  ///< DeltaNet's output takes its heads in HeadOrder::Grouped
};

struct ModelSpec : ModelConfig {
  std::vector<LayerSpec> layer_specs;
  std::vector<RopeSpec> ropes;
  float embedding_scale = 1;
  float residual_scale = 1;  ///< of all that a layer adds
  float logit_scale = 1;
  bool tied = false;  ///< the embedding is also the output head
  /// 0, or a window that the metadata states without saying which layers have it. No context may be
  /// longer.
  int unplaced_window = 0;
  int draft_layers = 0;  ///< for multi-token prediction (MTP), after the others; they are not run
  TensorRole feed_forward_norm = TensorRole::FeedForwardNorm;
  RotationSpec rotation;
};

/// Refuses a model that LanguageModel would: for its architecture, for a setting that packdot would
/// not honour, or for the name, shape or type of a tensor. It reads no matrix.
PACKDOT_API ModelSpec model_spec(const Checkpoint& checkpoint);

/// The names lack their ".weight", which all but DecayRates and AlphaBias have. A projection may
/// also have a ".bias".
struct TensorSpec {
  TensorRole role;
  int layer;  ///< -1 outside the layers
  std::string name;
  std::string hf_name;  ///< in transformers' model
  std::vector<int64_t> shape;
  /// If not 0, transformers keeps RoPE's pairs half a head of this size apart, and GGUF side by
  /// side.
  int interleaved_head = 0;
};

/// In the order of a file.
PACKDOT_API std::vector<TensorSpec> tensor_table(const ModelSpec& spec);

}  // namespace packdot
