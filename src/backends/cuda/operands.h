// Operands of the ops, as the kernels take them.
#pragma once

#include <bit>

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/rope.h"
#include "core/check.h"
#include "ops/features.h"
#include "ops/op.h"

namespace packdot::cuda {

/// What Sequences and AttentionResults handle for any kernel that is built on them.
inline constexpr Features kBatchFeatures = {Feature::Lse, Feature::Unmasked, Feature::RaggedPages,
                                            Feature::QueryOffsets};

inline int most_keys_of(const Attention& op) {
  return static_cast<int>(std::min(exact_table(op).cols * op.cache.page_tokens, kMostCount));
}

inline int64_t count_sequences(const auto& op) { return op.query_starts.cols - 1; }

/// With at most this many queries of a KV head in a sequence, warps divide the keys.
inline constexpr int64_t kFewQueries = 32;

inline int64_t heads_per_kv_head(const Attention& op) {
  return op.q.cols / op.cache.head_size() / op.cache.kv_heads;
}

inline int64_t queries_of(const Attention& op) { return op.q.rows * heads_per_kv_head(op); }

inline bool has_few_queries(const Attention& op) {
  return queries_of(op) / std::max<int64_t>(count_sequences(op), 1) <= kFewQueries;
}

/// What Attention and BlockScores have in common. Ragged pages fill in the rest.
Sequences sequences_of(const auto& op, int64_t tokens, int page_tokens) {
  const RaggedPages& ragged = op.ragged;
  return {.count = static_cast<int>(count_sequences(op)),
          .tokens = static_cast<int>(tokens),
          .query_starts = op.query_starts.template row<int32_t>(0),
          .lengths = ragged.key_starts.row<int32_t>(0),
          .page_starts = ragged.page_starts.row<int32_t>(0),
          .offsets = op.query_offsets.template row<int32_t>(0),
          .entries = static_cast<int>(std::min(ragged.pages.cols, kMostCount)),
          .page_shift = std::countr_zero(static_cast<unsigned>(page_tokens)),
          .causal = op.causal};
}

inline Sequences sequences_of(const Attention& op) {
  Sequences all = sequences_of(op, op.q.rows, op.cache.page_tokens);
  all.window = window_of(op);
  if (op.page_table) {
    all.lengths = op.lengths.row<int32_t>(0);
    all.entries = static_cast<int>(std::min(op.page_table.cols, kMostCount));
  }
  return all;
}

/// Either page table of an op. Ragged sequences share its one row.
inline Rows table_of(const Tensor& table) {
  Rows rows = rows_of(table);
  if (table.rows == 1) rows.pitch = 0;
  return rows;
}

inline BlockLists block_lists(const Attention& op) {
  if (!op.selected) return {};
  const BlockLists lists = {rows_of(op.selected), static_cast<int>(op.selected.cols / lists_of(op)),
                            op.block_pages};
  check(int64_t{lists.length} * lists.block_pages <= kMostCount / op.cache.page_tokens,
        "attention: a list of {} blocks of {} pages exceeds the limit of {} keys on cuda",
        lists.length, lists.block_pages, kMostCount);
  return lists;
}

/// The most that a query reads.
inline int keys_read(const Attention& op) {
  const BlockLists lists = block_lists(op);
  return op.selected ? lists.length * lists.block_pages * op.cache.page_tokens
                     : std::min(most_keys_of(op), window_of(op));
}

/// The type in which the tensor cores take a cache.
inline DType operand_type(const KvPages& cache) {
  return cache.keys.type == DType::BF16 ? DType::BF16 : DType::F16;
}

inline PagePool pool_of(const KvPages& cache) {
  const Rows keys = rows_of(cache.keys);
  const Rows values = rows_of(cache.values);
  return {.keys = keys,
          .values = values,
          .key_scales = rows_of(cache.key_scales),
          .value_scales = rows_of(cache.value_scales),
          .coding = cache.coding,
          .pages = cache.pages(),
          .kv_heads = cache.kv_heads,
          .head_size = static_cast<int>(cache.head_size()),
          .page_shift = std::countr_zero(static_cast<unsigned>(cache.page_tokens)),
          .aligned = keys.aligned() && values.aligned() && cache.head_size() % 8 == 0};
}

inline RotatedHeads heads_of(const Tensor& values, int64_t size, const Norm& norm) {
  return {rows_of(values), static_cast<int>(values.cols / size), rows_of(norm.weight), norm.eps};
}

inline RotatedHeads value_heads_of(const DecodeStep& step) {
  return heads_of(step.append.v, step.append.cache.head_size(), step.value_norm);
}

inline RopeArgs rope_args_of(const QkNormRope& op) {
  const int64_t pairs = op.frequencies.cols;
  return {.q = heads_of(op.q, 2 * pairs, op.q_norm),
          .k = heads_of(op.k, 2 * pairs, op.k_norm),
          .tokens = op.q.rows,
          .pairs = static_cast<int>(pairs),
          .positions = op.positions.row<int32_t>(0),
          .frequencies = op.frequencies.row<float>(0),
          .magnitude = op.magnitude,
          .adjacent = op.pairing == RopePairing::Adjacent};
}

}  // namespace packdot::cuda
