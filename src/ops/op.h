// What holds for an op on every back end.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string_view>

#include "packdot/ops.h"

namespace packdot {

class Backend;

inline constexpr int kMaxHeadSize = 576;
inline constexpr int kMaxIndexHeadSize = 256;
inline constexpr int kMaxWideHeadSize = 512;
inline constexpr int kMaxRotation = 1024;
inline constexpr int kMaxExperts = 1024;
/// For one token.
inline constexpr int kMaxChosenExperts = 32;
/// Activations that share a scale in Activations::Int8Groups.
inline constexpr int kActivationGroup = 16;

// Far above what real models need.
inline constexpr int kMostLayers = 1024;
inline constexpr int kMostHeads = 4096;

/// As in messages: "linear", "qk_norm_rope".
std::string_view name_of(const Op& op);

/// The M of the op's description. With none there is nothing to do.
int64_t rows_of(const Op& op);

/// Throws unless `backend` may trust the op's shapes, types, alignment and aliasing.
void check_op(const Op& op, const Backend& backend);

/// What a step stands for.
std::vector<Op> ops_of(const DecodeStep& step);

/// The experts that a Route chooses among, and how many it chooses: all but a shared one.
inline int64_t routed_experts(const Route& op) { return op.weights.rows - (op.shared ? 1 : 0); }
inline int64_t chosen_experts(const Route& op) { return op.experts.cols - (op.shared ? 1 : 0); }

/// The pictures of a Convolution, and the side of its kernel.
struct ConvolutionShape {
  explicit ConvolutionShape(const Convolution& op)
      : zoom(op.upsample ? 2 : 1),
        width(zoom * op.width),
        height(zoom * (op.x.rows / op.width)),
        side(op.weights.cols() == op.x.cols ? 1 : 3) {}

  /// The row of x under a pixel of y, or -1 beyond the edges.
  int64_t source(int64_t row, int64_t col) const {
    if (row < 0 || row >= height || col < 0 || col >= width) return -1;
    return row / zoom * (width / zoom) + col / zoom;
  }

  int zoom;
  int64_t width;  ///< of y
  int64_t height;
  int side;
};

/// Attention::scale, with its default filled in.
inline float score_scale(const Attention& op) {
  return op.scale != 0 ? op.scale : 1 / std::sqrt(static_cast<float>(op.cache.head_size()));
}

/// Attention::window, with one that holds every key for none.
inline int window_of(const Attention& op) { return op.window > 0 ? op.window : INT32_MAX; }

/// Whether a cache's rows are anything but the floats that they stand for.
inline bool is_coded(const KvPages& cache) {
  return cache.coding != KvCoding::Float || cache.key_scales || cache.value_scales ||
         cache.key_tensor_scale != 1 || cache.value_tensor_scale != 1;
}

/// As in latent attention.
inline bool values_are_keys(const KvPages& cache) {
  return cache.values.memory == cache.keys.memory && cache.values.offset == cache.keys.offset;
}

/// The columns of an Attention::mask for this many keys.
constexpr int64_t key_mask_words(int64_t keys) { return (keys + 63) / 64 * 2; }

inline Tensor gates_of(const SwiGlu& op) { return op.x.slice_cols(0, op.y.cols); }
inline Tensor ups_of(const SwiGlu& op) {
  return op.up ? op.up : op.x.slice_cols(op.y.cols, op.y.cols);
}

/// How many lists a token has in Attention::selected.
inline int64_t lists_of(const Attention& op) {
  return op.list_per_head ? op.q.cols / op.cache.head_size() : op.cache.kv_heads;
}

inline const Tensor& exact_table(const Attention& op) {
  return op.ragged.key_starts ? op.ragged.pages : op.page_table;
}

/// A sequence's keys, as far as its table has entries for them.
struct KeyRun {
  int64_t table_row = 0;
  int64_t first_entry = 0;
  int64_t length = 0;

  /// `table` is the op's page table, or one shaped like it.
  int64_t page(const Tensor& table, int64_t place) const {
    return table.row<int32_t>(table_row)[first_entry + place];
  }
};

/// These three read indices, which must lie in host memory.
inline KeyRun keys_of(const RaggedPages& ragged, int64_t s, int64_t page_tokens) {
  const int32_t* const entries = ragged.page_starts.row<int32_t>(0);
  const int32_t* const keys = ragged.key_starts.row<int32_t>(0);
  const int64_t first = std::clamp<int64_t>(entries[s], 0, ragged.pages.cols);
  const int64_t end = std::clamp<int64_t>(entries[s + 1], first, ragged.pages.cols);
  return {0, first,
          std::clamp<int64_t>(int64_t{keys[s + 1]} - keys[s], 0, (end - first) * page_tokens)};
}

inline KeyRun keys_of(const BlockScores& op, int64_t s) {
  return keys_of(op.ragged, s, kBlockTokens);
}

inline KeyRun keys_of(const IndexScores& op, int64_t s) {
  return keys_of(op.ragged, s, kBlockTokens);
}

inline KeyRun keys_of(const Attention& op, int64_t s) {
  if (op.ragged.key_starts) return keys_of(op.ragged, s, op.cache.page_tokens);
  const int64_t most = op.page_table.cols * op.cache.page_tokens;
  return {s, 0, std::clamp<int64_t>(op.lengths.row<int32_t>(0)[s], 0, most)};
}

inline PageShape shape_of(const KvPages& cache, const PageFormat& format) {
  return {format, cache.page_tokens, static_cast<int>(cache.head_size())};
}

}  // namespace packdot
