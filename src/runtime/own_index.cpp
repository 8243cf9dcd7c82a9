#include "runtime/own_index.h"

#include "core/math.h"
#include "ops/op.h"

namespace packdot {

OwnIndex::OwnIndex(const Device& device, std::shared_ptr<const PagePool> pool, int64_t tokens)
    : pool_(std::move(pool)), spec_(pool_->shape().own_index) {
  const int64_t keys = pool_->shape().pages * kPageTokens;
  const int64_t lists = spec_.pooled > 0 ? 1 : spec_.heads;
  scores_ = device.allocate(DType::F32, lists * ceil_div(keys, spec_.block_tokens()), tokens);
  chosen_ = device.allocate(DType::I32, tokens, lists * spec_.chosen);
  if (spec_.pooled > 0) {
    gathered_ = device.allocate(DType::F32, spec_.pooled * tokens, spec_.head_size);
    mask_ = device.allocate(DType::I32, tokens, key_mask_words(keys));
  } else if (!pool_->float_index(0)) {
    const ScalesShape scales = scales_shape(kIndexFormat, tokens, spec_.heads);
    query_codes_ = device.allocate(DType::U8, tokens, int64_t{spec_.heads} * kIndexBytes);
    query_scales_ = device.allocate(DType::U8, scales.rows, scales.cols);
  }
}

KvAppend OwnIndex::append(int layer, const Tensor& keys, const Tensor& slots) const {
  const Tensor index = pool_->float_index(layer);
  return {keys, keys, slots, {index, index, 1, kBlockTokens}};
}

/// A token's row of the index has its raw key, until the token completes a block: then it has the
/// block's key. So a sequence can be cut anywhere, and needs no state besides.
void OwnIndex::add_pooled_keys(const PageTables& tables, int layer, const QkNormRope& heads,
                               std::vector<Op>& ops) const {
  const int64_t tokens = heads.k.rows;
  ops.emplace_back(append(layer, heads.k, tables.index_slots));
  Tensor mean = gathered_.tensor().slice_rows(0, spec_.pooled * tokens);
  ops.emplace_back(GatherRows{pool_->float_index(layer), tables.pooled_slots, mean});
  while (mean.rows > tokens) {
    const Tensor later = mean.slice_rows(mean.rows / 2, mean.rows / 2);
    mean = mean.slice_rows(0, later.rows);
    ops.emplace_back(WeightedSum{mean, mean, 0.5F, later, 0.5F});
  }
  ops.emplace_back(QkNormRope{.q = mean,
                              .positions = tables.pooled_positions,
                              .frequencies = heads.frequencies,
                              .magnitude = heads.magnitude,
                              .pairing = heads.pairing,
                              .q_norm = heads.k_norm});
  ops.emplace_back(
      append(layer, mean, tables.pooled_slots.slice_cols((spec_.pooled - 1) * tokens, tokens)));
}

void OwnIndex::add_heads(const PageTables& tables, int layer, QkNormRope heads,
                         std::vector<Op>& ops) const {
  heads.positions = tables.positions;
  if (spec_.pooled > 0) {
    add_pooled_keys(tables, layer, heads, ops);
    heads.k = {};
  }
  ops.emplace_back(heads);
  if (!pool_->float_index(layer)) {
    ops.emplace_back(IndexAppend{heads.k, tables.index_slots, pool_->index(layer), kIndexFormat});
  } else if (heads.k) {
    ops.emplace_back(append(layer, heads.k, tables.index_slots));
  }
}

void OwnIndex::add_choice(const PageTables& tables, int layer, const Tensor& q,
                          Attention& attention, std::vector<Op>& ops) const {
  const auto own_rows = [&](const Tensor& all) { return all.slice_rows(0, q.rows); };
  const Tensor scores = {scores_.tensor().memory, DType::F32, scores_.tensor().rows, q.rows};
  if (const Tensor index = pool_->float_index(layer)) {
    ops.emplace_back(IndexScores{q, index, tables.starts, tables.index, spec_.pooled, scores});
  } else {
    const IndexVectors queries = {own_rows(query_codes_), own_rows(query_scales_)};
    ops.emplace_back(IndexQuantize{q, queries, kIndexFormat});
    ops.emplace_back(BlockScores{queries, pool_->index(layer), kIndexFormat, tables.starts,
                                 tables.index, scores, true});
  }
  ops.emplace_back(TopBlocks{.scores = scores,
                             .heads = spec_.pooled > 0 ? 1 : spec_.heads,
                             .valid = tables.reach,
                             .force_end = spec_.local,
                             .y = own_rows(chosen_)});
  if (spec_.pooled > 0) {
    attention.mask = own_rows(mask_);
    ops.emplace_back(BlockMask{own_rows(chosen_), tables.reach, spec_.pooled, attention.mask});
  } else {
    attention.selected = own_rows(chosen_);
    attention.block_pages = kBlockPages;
  }
}

}  // namespace packdot
