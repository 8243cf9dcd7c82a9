// The operations that every back end runs. Each is a struct of named operands, given to
// Device::run or Device::record.
//
// Unless stated, an operand may be F32, F16 or BF16, with any row stride. A value beyond ±65504
// overflows F16 to infinity. Indices are I32 vectors in device memory, so a recorded program serves
// every step; one that is out of range never causes an access out of bounds.
// An output may not overlap another operand, except where it says so.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "packdot/indexer.h"
#include "packdot/kv_format.h"
#include "packdot/matrix.h"
#include "packdot/stream_ops.h"
#include "packdot/tensor.h"

namespace packdot {

/// v[j] · (mean(v²) + eps)^(-1/2) · weight[j]. Skipped where `weight` is absent.
struct Norm {
  Tensor weight;  ///< [1, length of v]
  float eps = 1e-6F;
};

/// (v[j] - mean(v)) · (variance(v) + eps)^(-1/2) · (1 + scale[j]) + shift[j]. Skipped where both
/// vectors are absent.
struct Modulation {
  Tensor shift;  ///< [1, length of v]
  Tensor scale;
  float eps = 1e-6F;
};

/// What Q4_ZP and Q4_ZP_T weights are multiplied with. Other formats take only the first and last.
enum class Activations : uint8_t {
  Fastest,     ///< the device's choice
  Floats,      ///< W4A16: rounded to 16 bits at most
  Int8Groups,  ///< W4A8: int8 with a scale for every 16, ties to even
  Int8Rows,    ///< W4A8: int8 with a scale for the row, as in W8A8
  /// As Fastest, but a GPU may also round to int8, as a CPU does. For the layers of language
  /// models, where the effect has been measured.
  Int8Allowed,
};

/// How a gated network joins its gate g and its up value u.
enum class Activation : uint8_t {
  Silu,      ///< SwiGLU: g · σ(g) · u, where σ is the logistic function
  GeluTanh,  ///< GeGLU: g · σ(√(8/π) · (g + 0.044715 g³)) · u
  Clamped,   ///< g · σ(1.702 g) · (u + 1), once g is cut to at most 7 and u to within ±7
};

/// t = norm(x) · weightsᵀ + bias; then, with `swiglu`, t = activation(first half, second half);
/// then y = residual + gate · t.
struct Linear {
  Tensor x;        ///< [M, K]
  Matrix weights;  ///< [N, K]
  Tensor y;        ///< [M, N], or [M, N/2] with `swiglu`; must not overlap x
  Norm norm;
  Tensor bias;  ///< [1, N], optional
  bool swiglu = false;
  Tensor residual;        ///< shaped like y, optional; may be y itself
  Tensor gate;            ///< [1, y.cols], optional
  Modulation modulation;  ///< in place of `norm`
  Activations activations = Activations::Fastest;
  /// 0, or a power of two up to 1024 that divides K. After the norm, each run of that many elements
  /// is multiplied by the orthonormal Hadamard matrix, which spreads outliers before they are
  /// rounded. For the same product, the rows of the weights must have been rotated too.
  int rotation = 0;
  Tensor signs;  ///< [1, K], optional, and only with a rotation: multiplies the elements before it
  Activation activation = Activation::Silu;
};

/// y = x · weights, which carries a gradient back through a Linear. The weights are those that the
/// Linear has, and stay packed. Activations are never rounded to int8.
struct TransposedLinear {
  Tensor x;        ///< [M, N]
  Matrix weights;  ///< [N, K], uniform
  Tensor y;        ///< [M, K]
};

/// Ends a Linear under E LoRA adapters of rank R, of which each row takes its own. With
/// e = adapters[m], t = product[m] + norm(x[m]) · a[e]ᵀ · b[e]ᵀ, and the rest is as in Linear. A
/// row whose adapter is out of range, such as -1, keeps its product.
struct AddLora {
  static constexpr int kRankStep = 16;  ///< R is a multiple of it
  static constexpr int kMostParts = 8;

  Tensor x;         ///< [M, K], with K a multiple of 8, and rows aligned to 16 bytes
  Tensor product;   ///< [M, N]: the Linear's, with its bias
  Tensor adapters;  ///< [1, M]; it is read early, like weights, so no op may write it
  Tensor a;         ///< [E · P · R, K], contiguous and aligned; BF16 on CUDA
  Tensor b;         ///< [E · N, R], likewise, and of the same type
  Tensor y;         ///< [M, N], or [M, N/2] with `swiglu`
  /// How many of the N columns each of P stacked matrices has, such as q, k and v. A part meets
  /// only its own R rows of a[e]. If empty, P is 1.
  std::vector<int64_t> parts;
  Norm norm;  ///< with an aligned F32 weight
  bool swiglu = false;
  Activation activation = Activation::Silu;
  Tensor residual;  ///< shaped like y, optional; may be y itself
};

enum class Scoring : uint8_t {
  Softmax,  ///< s = softmax(l), over all experts
  Sigmoid,  ///< s = 1 / (1 + exp(-l))
};

/// Chooses k of E experts for each token, in f32, from the logits l = norm(x) · weightsᵀ + bias.
/// They are listed from the best down: by l for Softmax, and by s + choice_bias for Sigmoid. Of
/// equals the lower comes first. An expert's share is scale · s, divided by the sum of the chosen s
/// with `normalize`. A row with a logit that is not finite gets any k experts, and NaN shares.
struct Route {
  Tensor x;        ///< [M, K]
  Tensor weights;  ///< F32 [E, K], contiguous, with E at most 1024
  Tensor experts;  ///< I32 [M, k], written, with k at most E and at most 32
  Tensor shares;   ///< F32 [M, k], written
  Norm norm;
  Tensor bias;  ///< [1, E], optional
  Scoring scoring = Scoring::Softmax;
  Tensor choice_bias;  ///< [1, E], optional, and only for Sigmoid
  bool normalize = true;
  float scale = 1.0F;
  /// The last of the E is a shared expert. It is no choice, but last in every list, with the share
  /// 1 / (1 + exp(-l)).
  bool shared = false;
  Tensor expert_scales;  ///< F32 [1, E], optional: multiplies the share of each chosen one
};

/// A mixture of gated feed-forward networks, as two grouped products. With e = experts[m, j],
/// t = norm(x[m]) · gate_up[e]ᵀ + gate_up_bias[e] and h = activation(first half of t, second half),
/// y[m] = residual[m] + Σ shares[m, j] · (h · down[e]ᵀ + down_bias[e]), summed in a fixed order.
/// Only the listed experts are read. One outside the matrices, such as -1, adds nothing.
struct Experts {
  Tensor x;        ///< [M, K]
  Matrix gate_up;  ///< E experts of [2F, K], loaded with LoadOptions::experts
  Matrix down;     ///< E experts of [N, F], uniform
  Tensor experts;  ///< I32 [M, k], with k at most 32
  Tensor shares;   ///< F32 [M, k]
  Tensor y;        ///< [M, N]; may be x itself
  Norm norm;
  Tensor residual;  ///< shaped like y, optional; may be y itself
  /// Runs first, and a device may run both as one. It has this op's x, experts and shares, and
  /// its norm, though that may have other weights.
  std::optional<Route> route;
  Activation activation = Activation::Silu;
  Tensor gate_up_bias;  ///< F32 [E, 2F], optional
  Tensor down_bias;     ///< F32 [E, N], optional
};

/// A product for each of H heads: y[i] = x[i] · weights[i mod H]ᵀ.
struct HeadLinear {
  Tensor x;        ///< [M · H, K]
  Matrix weights;  ///< H heads of [N, K], uniform, loaded with LoadOptions::experts
  Tensor y;        ///< [M · H, N]
};

/// Normalises each run of norm.weight.cols elements: a whole row, or each head in it. The
/// weight may have several rows, which the runs take in turn.
struct RmsNorm {
  Tensor x;
  Tensor y;  ///< shaped like x; may be x itself
  Norm norm;
};

/// The end of a block whose output has a norm of its own: y = scale · (residual + norm(t)). Here t
/// is x or, with z, x_norm(x) + z_norm(z).
struct NormAdd {
  Tensor x;
  Norm norm;
  Tensor residual;  ///< shaped like x
  Tensor y;         ///< likewise; may be the residual itself
  float scale = 1.0F;
  Tensor z;  ///< shaped like x, optional
  Norm x_norm;
  Norm z_norm;
};

/// y[m, f] = activation(x[m, f], x[m, F + f]).
struct SwiGlu {
  Tensor x;  ///< [M, 2F], or with `up` just the gates
  Tensor y;  ///< [M, F]
  Activation activation = Activation::Silu;
  Tensor up;  ///< [M, F], optional
};

/// y = cap · tanh(x / cap). An infinity becomes NaN, so that no cap hides an overflow.
struct SoftCap {
  Tensor x;
  Tensor y;  ///< shaped like x; may be x itself
  float cap = 1.0F;
};

/// y = x / (1 + exp(-gate)).
struct SigmoidGate {
  Tensor x;
  Tensor gate;  ///< shaped like x
  Tensor y;     ///< shaped like x; may be x itself
};

/// y[m] = table[ids[m]], or zeros for an id outside the table.
struct Embed {
  Matrix table;  ///< [V, K], uniform
  Tensor ids;    ///< [1, M]
  Tensor y;      ///< [M, K]
  /// These two as in Linear, for a table that was rotated like its weights. They are undone, so the
  /// signs come last.
  int rotation = 0;
  Tensor signs;
};

/// y[m] = x[indices[m]], or zeros for an index outside x.
struct GatherRows {
  Tensor x;
  Tensor indices;  ///< [1, M]
  Tensor y;        ///< [M, x.cols]
};

/// y[m · k + j, c] = x[m, columns[orders[m, j], c]], or zero where an index is out of range. It
/// puts activations in the order of a matrix whose columns were sorted, or in that of each chosen
/// expert.
struct GatherCols {
  Tensor x;
  Tensor columns;  ///< I32, a row for each order
  Tensor y;        ///< [M · k, columns.cols]
  Tensor orders;   ///< I32 [M, k]; if absent, k is 1 and all take the first
};

/// The first column that holds each row's largest value. NaN never wins; a row of them gives 0.
struct Argmax {
  Tensor x;        ///< [M, N]
  Tensor indices;  ///< [1, M], written
  /// A row that holds NaN or an infinity gives -1 instead.
  bool finite = false;
};

/// A row of Sample::biases. The logit is multiplied first, if the token is `repeated`.
struct LogitBias {
  int32_t token = 0;
  float offset = 0;  ///< -inf bans the token
  int32_t repeated = 0;
};

/// A row of Sample::settings. Sampler::next makes one.
struct SampleSettings {
  float scale = 0;  ///< log2(e) / temperature; 0 takes the likeliest token
  int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  uint32_t uniform = 0;  ///< the random number, out of 2³²
  /// What multiplies the logit of a repeated token, by its sign.
  float positive_factor = 1;
  float negative_factor = 1;
  int32_t first_bias = 0;  ///< a run of Sample::biases, with no token twice
  int32_t biases = 0;
  int32_t mask = -1;   ///< a row of Sample::masks; any other allows every token
  int32_t token = -1;  ///< if it is one, it is taken with no draw, to learn its log-probability
  int32_t alternatives = -1;  ///< how many to list; below 0, not even the token's own is written
};

/// Draws a token from each row of logits. The biases and the mask apply first, and then the
/// temperature, top-k, top-p and min-p. Probabilities are integers, out of 2³¹ for the likeliest
/// token, so every device draws the same token from the same logits.
struct Sample {
  static constexpr int32_t kNotFinite = -1;  ///< in place of a token: a logit is NaN or infinite
  static constexpr int32_t kNoneAllowed = -2;
  static constexpr int kMostAlternatives = 32;

  Tensor x;         ///< F32 [M, N], with N up to 2²⁴
  Tensor settings;  ///< I32 [M, 12]: SampleSettings
  Tensor tokens;    ///< [1, M], written
  Tensor biases;    ///< I32 [any, 3], optional: LogitBias
  Tensor masks;     ///< I32 [any, ⌈N / 32⌉], optional: bit t % 32 of word t / 32 allows token t
  /// F32 [M, 1 + K], optional: ln softmax(x) of the token, and then of the alternatives.
  Tensor logprobs;
  Tensor alternatives;  ///< I32 [M, K], if K is not 0: the likeliest tokens in x, in order
};

enum class RopePairing : uint8_t {
  Adjacent,  ///< elements 2j and 2j + 1 ("normal")
  Halves,    ///< elements j and j + D/2 ("neox")
};

/// Normalises each head of q and k, then turns its pair j by the f32 product
/// positions[m] · frequencies[j] and multiplies it by `magnitude`. Works in place. With several
/// axes, each row of `positions` serves an equal run of the pairs.
struct QkNormRope {
  Tensor q;            ///< [M, heads · D]
  Tensor k;            ///< [M, kv_heads · D], optional
  Tensor positions;    ///< [axes, M]
  Tensor frequencies;  ///< F32 [1, D/2], from rope_table() in packdot/rope.h; D is at most 576
  float magnitude = 1.0F;
  RopePairing pairing = RopePairing::Halves;
  Norm q_norm;
  Norm k_norm;
};

/// How a KvPages stores its rows. Only Attention takes more than unscaled F16.
enum class KvCoding : uint8_t {
  Float,  ///< F16 or BF16, D columns
  E4m3,   ///< U8, D columns
  Nvfp4,  ///< U8, D / 2 columns of codes as in an index vector, with D a multiple of 16
};

/// One layer's pool of cache pages. Head h of token t in page p is row
/// (p · kv_heads + h) · page_tokens + t. Rows that hold no token may hold anything, NaN included.
struct KvPages {
  Tensor keys;    ///< [pages · kv_heads · page_tokens, D], contiguous, with D at most 576
  Tensor values;  ///< of the same shape and type; the keys themselves for latent attention
  int kv_heads = 1;
  int page_tokens = 64;  ///< a power of two, at least 16
  KvCoding coding = KvCoding::Float;
  Tensor key_scales;  ///< U8 [keys.rows, D / 16] of E4M3, contiguous; just for Nvfp4
  Tensor value_scales;
  float key_tensor_scale = 1.0F;  ///< multiplies every key
  float value_tensor_scale = 1.0F;

  int64_t head_size() const { return coding == KvCoding::Nvfp4 ? 2 * keys.cols : keys.cols; }
  int64_t pages() const { return keys.rows / (int64_t{kv_heads} * page_tokens); }
};

/// Stores token m at slots[m] = page · page_tokens + t. A slot outside the pool, such as -1, skips
/// the token. What f16 cannot hold is stored as NaN, which reaches every query that sees it: an
/// infinite key could score -inf and vanish.
struct KvAppend {
  Tensor k;      ///< [M, kv_heads · D]
  Tensor v;      ///< [M, kv_heads · D]; k itself if the values are the keys
  Tensor slots;  ///< [1, M]
  KvPages cache;
  /// Runs first, on this op's k, and a device may run both as one. Afterwards k may hold anything.
  /// Not in a DecodeStep, nor where the values are the keys.
  std::optional<QkNormRope> rope;
};

/// One layer's pool of compressed pages, beside a KvPages that gives their shape. Head h of page p
/// is row p · kv_heads + h. Every page in use is full, and rows are 4-byte aligned.
struct PackedPages {
  Tensor keys;    ///< U8 [pages · kv_heads, page_bytes of key_format]
  Tensor values;  ///< U8 [pages · kv_heads, page_bytes of value_format]
  PageFormat key_format;
  PageFormat value_format;
  /// F16 [pages · kv_heads, 2D], optional: the least key in each channel, then the greatest.
  Tensor bounds;
};

/// Encodes page sources[i] of `cache` as page targets[i] of `packed`, unless either is outside its
/// pool. No target may appear twice. A page that holds NaN or an infinity becomes NaN throughout.
struct KvCompress {
  KvPages cache;
  PackedPages packed;
  Tensor sources;  ///< [1, M]
  Tensor targets;  ///< [1, M]
};

/// The keys of S sequences, as running totals and one list of pages. A sequence's entries are
/// clamped to the list, and its length to what they span.
struct RaggedPages {
  Tensor key_starts;   ///< [1, S + 1]; the differences are the lengths
  Tensor page_starts;  ///< [1, S + 1]: where each sequence's entries start in `pages`
  Tensor pages;        ///< [1, N]; sequences may share pages
};

/// The two ops that lead up to the Attention of a decode step, where a device may run all three as
/// one. They take the Attention's own q and cache, and the same k. Row s is the last token of
/// sequence s, or padding, whose sequence has no keys. Afterwards q, k and v may hold anything.
struct DecodeStep {
  QkNormRope rope;
  KvAppend append;
  Norm value_norm;  ///< of each head of v, before the append
  /// Above 1, the step verifies drafts: a sequence has 0 to this many rows, which are its last
  /// tokens and lie where query_starts says. Padding rows follow them all, and have the slot -1.
  int most_tokens = 1;
};

/// Softmax attention for a ragged batch of S sequences, whose keys are already in the cache.
///
/// Sequence s owns the rows query_starts[s] to query_starts[s + 1] - 1, which are its last tokens:
/// when causal, query i of n sees the first lengths[s] - n + i + 1 keys. A length is clamped to
/// what the page table spans, and keys in a page outside the pool are unseen. A query that sees no
/// key gives zeros and an lse of -inf, as do the padding rows from query_starts[S] on.
///
/// With `packed`, a page may be in either pool or in both. Of two copies, a query reads the exact
/// one for the page of its last key and the `exact_pages` before it, and otherwise the compressed
/// one. So a prompt reads just what it would have read token by token.
struct Attention {
  Tensor q;  ///< [M, heads · D]; head h reads KV head h / (heads / kv_heads)
  KvPages cache;
  Tensor page_table;    ///< [S, most pages in a sequence]
  Tensor query_starts;  ///< [1, S + 1], never decreasing, from 0 to at most M
  Tensor lengths;       ///< [1, S]
  Tensor y;             ///< shaped like q
  Tensor lse;           ///< F32 [M, heads], optional: ln Σ exp(score), to merge partial results
  float scale = 0.0F;   ///< multiplies q · k; 0 stands for 1/√D
  bool causal = true;
  PackedPages packed;   ///< optional
  Tensor packed_table;  ///< shaped like page_table, or like ragged.pages
  int exact_pages = 0;
  /// [M, lists · k], optional: the only blocks that a token's queries see, by their places in the
  /// sequence and in any order. Others, such as -1, are skipped. None may appear twice in a list.
  Tensor selected;
  bool list_per_head = false;  ///< a token has a list for each query head, not for each KV head
  int block_pages = 1;         ///< pages in a block
  RaggedPages ragged;          ///< optional, in place of page_table and lengths
  /// [1, S], optional, and only when causal: query i sees the first query_offsets[s] + i + 1 keys.
  Tensor query_offsets;
  std::optional<DecodeStep> step;  ///< runs first
  /// 0, or the most keys that a query sees: the last of its causal ones. The pages
  /// before a sequence's earliest window are never read, so their entries may be anything.
  int window = 0;
  /// F32 [1, heads], optional, and not with `lse`: the score of one more key, whose value is zero.
  Tensor sinks;
  /// I32 [M, 2 · ⌈keys that page_table spans / 64⌉], optional, and not with a window or lists: a
  /// token's queries see key t only if bit t % 32 of word t / 32 is set.
  Tensor mask;
};

/// Which of G key heads value head h of H uses.
enum class HeadOrder : uint8_t {
  Grouped,  ///< h / (H / G), as in transformers
  Tiled,    ///< h mod G, as in the GGUF files of Qwen3.5
};

/// Gated DeltaNet for a ragged batch of S sequences, with H value heads and G key heads of size D.
///
/// Each channel of qkv is convolved causally and goes through silu. Each head of q and k is then
/// divided by √(its sum of squares + 10⁻⁶), and q by √D too. With β = 1 / (1 + exp(-b)) and
/// g = rates · ln(1 + exp(a + a_bias)), a token turns a head's D × D state S into exp(g) · S, and
/// adds β · k · (v - Sᵀk)ᵀ to that. Then y = norm(Sᵀq) · silu(z).
///
/// Sequence s owns the rows query_starts[s] to query_starts[s + 1] - 1, and padding rows give
/// zeros. A *slot* is a row of `states`. One outside it, such as -1, reads as the state before the
/// first token, which is all zeros, and is not written. A sequence without rows writes nothing. A
/// slot that is written may appear only once more, as the source of which it is the target.
struct DeltaNet {
  static constexpr int kTaps = 4;

  Tensor qkv;     ///< [M, (2G + H) · D], where G divides H
  Tensor z;       ///< [M, H · D]
  Tensor b;       ///< [M, H]
  Tensor a;       ///< [M, H]
  Tensor taps;    ///< F32 [4, qkv.cols], of which the last multiplies a token's own input
  Tensor rates;   ///< F32 [1, H], none above 0
  Tensor a_bias;  ///< F32 [1, H]
  Norm norm;      ///< gives D, a multiple of 16 up to 128
  HeadOrder head_order = HeadOrder::Grouped;
  Tensor y;             ///< shaped like z
  Tensor query_starts;  ///< [1, S + 1], never decreasing, from 0 to at most M
  /// F32 [slots, delta_state_floats(H, D)], contiguous and 16-byte aligned. For each head it has S,
  /// and then the last three inputs of its q, of its k and of its v. Heads that share q and k must
  /// have the same inputs of those, as they do in every state that this op writes.
  Tensor states;
  Tensor sources;  ///< [1, S]: the slots that the sequences start from
  Tensor targets;  ///< [1, S]: those that they end in
  /// [1, S], optional: slots that get the state after the first snapshot_tokens[s] of the rows, if
  /// that is from 1 to their number.
  Tensor snapshots;
  Tensor snapshot_tokens;
  bool sigmoid_gate = false;  ///< y takes 1 / (1 + exp(-z)) in place of silu(z)
  /// I32 [T, S], optional: row t has slots that get the state after a sequence's first t + 1 rows,
  /// if it has that many. A rejected draft is then taken back by going on from one of them.
  Tensor intermediates;
};

constexpr int64_t delta_state_floats(int64_t heads, int64_t head_size) {
  return heads * (head_size + int64_t{3} * (DeltaNet::kTaps - 1)) * head_size;
}

/// A causal convolution of each channel, for a ragged batch with slots as in DeltaNet:
/// y[t] = residual[t] + silu(Σ taps[j] · x[t - (T - 1 - j) · dilation]). Padding rows get just the
/// residual.
struct CausalConvolution {
  Tensor x;     ///< [M, C]
  Tensor taps;  ///< F32 [T, C], with T at least 2
  int dilation = 1;
  Tensor residual;  ///< shaped like x
  Tensor y;         ///< likewise; may be the residual itself
  Tensor query_starts;
  Tensor states;  ///< F32 [slots, history() · C]: the last inputs, from the oldest on
  Tensor sources;
  Tensor targets;
  Tensor snapshots;
  Tensor snapshot_tokens;

  int64_t history() const { return (taps.rows - 1) * dilation; }
};

/// Ranks the pages of a ragged batch, as in Attention, for TopBlocks: a page gets the largest q · k
/// that its bounds allow, summed over the queries that share the KV head. A page outside the pool
/// gets +inf, and those from valid[m] on are left alone.
struct PageRelevance {
  Tensor q;       ///< [M, heads · D]
  Tensor bounds;  ///< as in PackedPages
  int kv_heads = 1;
  Tensor page_table;    ///< [S, B]
  Tensor query_starts;  ///< [1, S + 1]
  Tensor valid;         ///< [1, M]
  Tensor y;             ///< F32 [kv_heads · B, M]
};

/// Makes index vectors. One that has fewer than 128 elements is padded with zeros, as are
/// preordered scales. Values that are not finite give unspecified codes.
struct IndexQuantize {
  Tensor x;        ///< [M, H · summed · D], with D at most 128
  IndexVectors y;  ///< M rows of H
  IndexFormat format;
  float tensor_scale = 1.0F;  ///< nvfp4 stores x divided by this
  int summed = 1;             ///< each vector is the f32 sum of this many adjacent heads
  int parts = 1;              ///< a head has this many times D elements, and gives as many vectors
};

/// Quantises token m as IndexQuantize does, and stores it at slots[m] = page · 128 + t. A slot
/// outside the pool skips the token. Keys that are ranked together need the same tensor scale.
struct IndexAppend {
  Tensor k;      ///< [M, index.heads · D], with D at most 128
  Tensor slots;  ///< [1, M]
  IndexPages index;
  IndexFormat format;
  float tensor_scale = 1.0F;
};

/// Copies scales from one layout to the other, with zeros as padding.
struct ReorderScales {
  Tensor x;
  Tensor y;
  IndexFormat format;  ///< of y
};

/// y[h · B + j, m] is the largest dot product of head h of query m with the keys that it sees in
/// block j of its sequence, or -inf if it sees none. Which it sees is as in Attention. Elements
/// are decoded exactly, and summed in f32 or better. A NaN scale on the query or on such a key
/// gives an unspecified score.
struct BlockScores {
  IndexVectors q;    ///< M rows of H; head h reads key head h / (H / index.heads)
  IndexPages index;  ///< one page is one block
  IndexFormat format;
  Tensor query_starts;  ///< [1, S + 1]
  RaggedPages ragged;
  Tensor y;  ///< F32 [H · B, M]; blocks from B on are left out
  bool causal = false;
  Tensor query_offsets;  ///< [1, S], optional, and only when causal
  /// [1, M], optional, written: the number of blocks up to each query's last key, for TopBlocks.
  Tensor valid;
};

/// Ranks the blocks of a ragged, causal batch for TopBlocks, by an index of floats that has one key
/// for all heads. A page outside the pool scores -inf. What a query does not see is left alone, and
/// blocks from B on are left out.
struct IndexScores {
  Tensor q;     ///< [M, H · D], with D at most 256
  Tensor keys;  ///< F16 [pages · 128, D], contiguous
  Tensor query_starts;
  RaggedPages ragged;
  /// With 0, y is [H · B, M] as in BlockScores. With 1, 2, 4 or 8, a block is that many tokens and
  /// has the key of its last one; y is then [B, M], and holds the sum over heads of max(q · k, 0).
  int pooled = 0;
  Tensor y;  ///< F32
};

/// Makes an Attention::mask that allows the listed blocks, and all from valid[m] on.
struct BlockMask {
  Tensor blocks;         ///< I32 [M, k]; those out of range, such as -1, are skipped
  Tensor valid;          ///< [1, M]
  int block_tokens = 1;  ///< a power of two up to 32
  Tensor y;              ///< I32 [M, any]
};

/// For each head and query, lists k of the first valid[m] blocks in ascending order, then -1: the
/// first `force_begin`, the last `force_end`, and those with the highest scores. Of equal scores
/// the lower block wins, and NaN counts as -inf.
struct TopBlocks {
  Tensor scores;  ///< F32 [heads · B, M]
  int heads = 1;
  Tensor valid;  ///< [1, M], optional; clamped to 0 to B
  int force_begin = 0;
  int force_end = 0;
  Tensor y;  ///< I32 [M, heads · k]
};

/// Compressed pages of one shape, each in memory of its own.
struct PageRun {
  PageShape shape;
  std::vector<Tensor> pages;  ///< each U8 [1, page_bytes(shape)], 4-byte aligned
  Tensor basis;               ///< F16 [groups · rank, group], just for ProjectBasis::SvdShared

  int64_t tokens() const { return std::ssize(pages) * shape.tokens; }
};

/// y[m, t] = q[m] · key t, with no mask and no scale.
struct ScorePages {
  Tensor q;  ///< [M, D]
  PageRun keys;
  Tensor y;  ///< [M, keys.tokens()]
};

/// y[m] = residual[m] + Σ weights[m, t] · value t.
struct MixPages {
  Tensor weights;  ///< [M, values.tokens()]
  PageRun values;
  Tensor y;         ///< [M, D]
  Tensor residual;  ///< shaped like y, optional; may be y itself
};

/// y = a · x + b · z.
struct WeightedSum {
  Tensor x;
  Tensor y;  ///< shaped like x; may be x itself
  float a = 1.0F;
  Tensor z;  ///< shaped like x, optional
  float b = 1.0F;
};

/// Measures a picture for a group norm, which is then x[p, c] · y[0, c] + y[1, c]. Convolution
/// applies that, also to other pixels than those measured.
struct GroupNormFactors {
  Tensor x;       ///< [pixels, C]
  Tensor weight;  ///< [1, C]
  Tensor bias;    ///< [1, C]
  Tensor y;       ///< F32 [2, C]
  int groups = 32;
  float eps = 1e-6F;
};

/// y = residual + bias + the convolution of u with a stride of 1, where u is x after `factors`,
/// `silu` and `upsample`, and is zero beyond its edges. A picture has a row for each pixel, in
/// reading order.
struct Convolution {
  Tensor x;           ///< [height · width, C]
  int64_t width = 0;  ///< of x
  /// [N, C] for a kernel of 1×1, or [N, 9C] for 3×3 with the taps in reading order. F32, F16 or
  /// BF16, uniform, and without a multiplier.
  Matrix weights;
  Tensor y;        ///< [x.rows, N], or [4 · x.rows, N] with `upsample`
  Tensor factors;  ///< as GroupNormFactors::y, optional
  bool silu = false;
  bool upsample = false;  ///< each pixel becomes 2×2
  Tensor bias;            ///< [1, N], optional
  Tensor residual;        ///< shaped like y, optional; may be y itself
};

/// y = softmax(q · kᵀ / √D) · v for one head that may be too wide for a KvPages, with no mask.
struct WideAttention {
  Tensor q;  ///< [M, D], with D at most 512
  Tensor k;  ///< [N, D], contiguous, with N at least 1
  Tensor v;  ///< of the same shape and type, contiguous
  Tensor y;  ///< shaped like q
};

using Op = std::variant<
    Linear, RmsNorm, SwiGlu, Embed, GatherRows, Argmax, QkNormRope, KvAppend, Attention, KvCompress,
    PageRelevance, TopBlocks, ScorePages, MixPages, IndexQuantize, IndexAppend, ReorderScales,
    BlockScores, WeightedSum, GroupNormFactors, Convolution, WideAttention, Route, Experts,
    SigmoidGate, DeltaNet, Sample, GatherCols, HeadLinear, NormAdd, SoftCap, IndexScores, BlockMask,
    CausalConvolution, MixStreams, AddToStreams, MatchStreams, TransposedLinear, AddLora>;

}  // namespace packdot
