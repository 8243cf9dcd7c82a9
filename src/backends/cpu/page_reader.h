// Products of a few float vectors with a compressed KV page, which is decoded in registers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "backends/cpu/simd.h"
#include "core/math.h"
#include "formats/kv/layout.h"

PACKDOT_SIMD_BEGIN

/// One vector of floats for each query.
struct Vectors {
  float* data;
  int64_t stride;

  float* operator[](int64_t query) const { return data + query * stride; }
  Vectors from(int64_t query) const { return {(*this)[query], stride}; }
};

/// Room for kTileRows vectors of `size`. A chunk may start at any row, so its last load can reach
/// a whole SIMD vector past the end.
inline Vectors take_vectors(int64_t size, Workspace& workspace) {
  const int64_t stride = round_up(size, kLanes) + kLanes;
  return {workspace.own<float>(kTileRows * stride), stride};
}

HWY_INLINE void clear(Vectors vectors, int count) {
  for (float* at = vectors.data; at < vectors[count]; at += kLanes) store(splat(0), at);
}

struct PageBytes {
  const std::byte* bytes;
  const std::byte* next;  ///< the page to prefetch; `bytes` if there is none
  const std::byte* shared_basis = nullptr;
};

struct Chunk;

/// Four vectors for each query must stay in registers, beside a strip and its constants.
inline constexpr int kQueriesAtOnce = kRegisters / 8;

/// One loop, compiled for 1 query, for 2, and so on up to kQueriesAtOnce.
struct PageLoop {
  using Function = void (*)(Chunk chunk, Vectors in, Vectors out);

  explicit operator bool() const { return functions[0] != nullptr; }
  void operator()(const Chunk& chunk, Vectors in, Vectors out, int queries) const;

  Function functions[4] = {};
};

/// Reads pages of one shape, for one thread and at most kTileRows queries at a time.
///
/// Both products add to their output. Their vectors come from take_vectors, and those that they
/// read hold zeros beyond the channels or tokens in use.
class PageReader {
 public:
  /// `may_round` lets the products of an operand and a page's scales be rounded to 16 bits.
  PageReader(const PageShape& shape, Workspace& workspace, bool may_round = false);

  /// The format, and how it is read.
  std::string description() const;

  /// The lengths of the vectors, with the padding of the last group.
  int channels() const { return layout_.format.per_channel ? layout_.rows : layout_.padded_cols(); }
  int tokens() const { return layout_.format.per_channel ? layout_.padded_cols() : layout_.rows; }

  /// Fills a channel vector with `scale` times `query`, as `score` takes it.
  void load_query(Row query, float scale, float* to) const;
  /// Turns a sum from `mix` into the head's own channels.
  void restore(float* sum) const;

  /// Unless the page is per-channel, its rows from `tokens` on are not read.
  void score(const PageBytes& page, int tokens, Vectors queries, Vectors logits, int count) const;
  void mix(const PageBytes& page, int tokens, Vectors weights, Vectors sums, int count) const;

 private:
  /// With X as the first `rows` of the stored matrix: out += X · in, and out += Xᵀ · in.
  void dot(const PageBytes& page, int rows, Vectors in, Vectors out, int count) const;
  void combine(const PageBytes& page, int rows, Vectors in, Vectors out, int count) const;
  void score_low_rank(const PageBytes& page, int rows, const float* query, float* logits) const;

  Chunk chunk_at(const PageBytes& page, int first, int rows) const;
  void widen_factors(const PageBytes& page, kv::Array array, int first, int rows, float* to) const;
  Row stored_row(const PageBytes& page, int row) const;

  kv::PageLayout layout_;
  PageLoop dot_;  ///< absent where a group is no whole number of strips
  PageLoop combine_;
  float* scratch_;
  float* scales_;
  float* biases_;
  float* basis_;
};

PACKDOT_SIMD_END
