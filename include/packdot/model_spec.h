// What a language model computes and which tensors it has, apart from any device.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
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
  int kv_heads = 0;  ///< these two are of the layers without a window, where they differ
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
  Embedding, LayerEmbeddings, LayerProjection, LayerProjectionNorm,
  OutputStreamNorm, OutputStreamDown, OutputStreamUp, OutputNorm, Head,
  MtpEmbeddingNorm, MtpHiddenNorm, MtpProjection, MtpOutputNorm,
  NgramKey, NgramValue, NgramKeyNorm, NgramQueryNorm, NgramConvolutionNorm, NgramConvolution,
  MixerStreamNorm, MixerStreamDown, MixerStreamInject, MixerStreamDownAndInject, MixerStreamUp,
  AttentionNorm, Query, Key, Value, QueryKeyValue, QueryNorm, KeyNorm, AttentionOutput, Sinks,
  QueryDown, QueryLatentNorm, QueryUp, LatentDown, LatentNorm, KeyUp, ValueUp,
  IndexQuery, IndexKey, IndexQueryNorm, IndexKeyNorm,
  OutputGate, DeltaInputs, GroupedDeltaInputs, Beta, Alpha, BetaAlpha, GroupedBetaAlpha,
  Convolution, DecayRates, AlphaBias, DeltaNorm, DeltaOutput,
  FeedForwardNorm, PostAttentionNorm, PostFeedForwardNorm,
  FeedForwardStreamNorm, FeedForwardStreamDown, FeedForwardStreamInject,
  FeedForwardStreamDownAndInject, FeedForwardStreamUp,
  LayerInputGate, LayerInputOutput, LayerInputNorm, LayerScale, Gate, Up, Down,
  Router, RouterNorm, ChoiceBias, ExpertScales, ExpertsNorm, PostMlpNorm, PostExpertsNorm,
  ExpertGates, ExpertUps, ExpertGatesAndUps, ExpertDowns,
  SharedRouter, SharedGate, SharedUp, SharedDown,
};
// clang-format on

/// A layer's own index, by which each token chooses the blocks of keys that it attends to. Its
/// heads share one key, and have norms and the layer's RoPE.
struct IndexSpec {
  int heads = 0;  ///< 0: there is no index
  int head_size = 0;
  int chosen = 0;  ///< blocks
  /// As in IndexScores. With 0, each KV head has an index head and a list of its own. Otherwise all
  /// heads attend to the best whole blocks, and to the unfinished one.
  int pooled = 0;
  int local = 0;  ///< the latest blocks, which are always among the chosen

  int block_tokens() const { return pooled > 0 ? pooled : kBlockTokens; }
  /// Up to this many tokens, nothing is left out.
  int64_t budget() const { return int64_t{chosen} * block_tokens(); }
  bool operator==(const IndexSpec&) const = default;
};

/// Multi-head latent attention (MLA). The cache has only a latent and the rotated channels of the
/// key, which together are the one KV head of the AttentionSpec.
struct LatentSpec {
  int query_rank = 0;
  int rank = 0;
  int plain_size = 0;  ///< the channels of a head's q and k that do not turn
  int value_size = 0;
  float norm_eps = 0;  ///< of the two latents
};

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
  bool sinks = false;
  bool value_norm = false;        ///< each head of v is normalised, without weights
  bool values_from_keys = false;  ///< K = V: v is the projection of k, before its norm
  int cache_of = -1;  ///< an earlier layer whose keys and values this one reads, having none itself
  IndexSpec index;
  std::optional<LatentSpec> latent;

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
  bool sigmoid_gate = false;

  int64_t key_width() const { return int64_t{key_heads} * head_size; }
  int64_t value_width() const { return int64_t{heads} * head_size; }
  int64_t qkv_width() const { return 2 * key_width() + value_width(); }
};

/// A gated network.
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
  bool fused = false;       ///< one tensor has each expert's gate and then its up
  int shared_width = 0;     ///< of the expert that Route::shared adds; 0: there is none
  bool shared_gate = true;  ///< otherwise its share is 1
  bool choice_bias = false;
  float scale = 1;  ///< of the chosen ones' shares
  /// 0, or the width of an MLP beside them, as in Gemma 4. The MLP, the router and the experts then
  /// have norms of their own, and each expert has a scale.
  int mlp_width = 0;
};

using FeedForwardSpec = std::variant<MlpSpec, ExpertsSpec>;

/// Each half normalises the residual stream, and adds its result to it.
struct LayerSpec {
  std::variant<AttentionSpec, DeltaNetSpec> mixer;
  FeedForwardSpec feed_forward;
};

/// A residual of several streams (hyper-connections). Each half of a layer reads a gated mean of
/// them in place of a norm, and adds its result to each through a gate.
struct StreamsSpec {
  int count = 1;
  int rank = 0;        ///< of the product that gives the gates of the mean
  bool fused = false;  ///< one tensor has its first factor and the other gates' rows
};

/// A table with rows for the hashes of n-grams, which are added to the streams before one layer.
struct NgramSpec {
  int layer = -1;  ///< -1: there is no table
  int longest = 0;
  int heads_each = 0;  ///< for each length from 2 on
  int row_width = 0;
  int taps = 0;       ///< of a convolution, at a dilation of `longest`
  int end_token = 0;  ///< no n-gram reaches back beyond one
  int64_t rows = 0;
  std::vector<int64_t> multipliers;  ///< for each token, from the latest back
  std::vector<int64_t> offsets;      ///< of each head's rows
  std::vector<int64_t> sizes;

  int heads() const { return (longest - 1) * heads_each; }
  int64_t width() const { return int64_t{heads()} * row_width; }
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
  /// Whether layer_specs ends with an MTP head's, which `layers` does not count.
  bool has_mtp() const { return std::ssize(layer_specs) > layers; }

  std::vector<LayerSpec> layer_specs;
  std::vector<RopeSpec> ropes;
  bool needs_rope_divisors = false;  ///< the tensor `rope_freqs`, which serves the first of those
  float embedding_scale = 1;
  float residual_scale = 1;  ///< of all that a layer adds
  float logit_scale = 1;
  bool tied = false;  ///< the embedding is also the output head
  /// 0, or a window that the metadata states without saying which layers have it. No context may be
  /// longer.
  int unplaced_window = 0;
  int draft_layers = 0;  ///< for multi-token prediction (MTP), after the others in a file
  /// What the layer of an MTP head is, in a family whose head packdot can run.
  std::optional<LayerSpec> mtp_layer;
  TensorRole feed_forward_norm = TensorRole::FeedForwardNorm;
  RotationSpec rotation;
  Activation activation = Activation::Silu;
  float logit_cap = 0;        ///< as in SoftCap; 0: none
  bool post_norms = false;    ///< each half of a layer also normalises its result (sandwich norms)
  bool layer_scales = false;  ///< a layer ends by multiplying the residual by a number of its own
  int layer_input_width = 0;  ///< of the embeddings that each layer gets for itself
  StreamsSpec streams;
  NgramSpec ngrams;
  std::set<TensorRole> biased;  ///< those that must have a ".bias", with a value for each row
  /// Where transformers has another name than in most families.
  std::map<TensorRole, std::string> hf_names;
};

/// Refuses a model that LanguageModel would: for its architecture, for a setting that packdot would
/// not honour, or for the name, shape or type of a tensor. It reads no matrix.
PACKDOT_API ModelSpec model_spec(const Checkpoint& checkpoint);

/// The names lack their ".weight", which all but a few vectors have. A projection may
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
