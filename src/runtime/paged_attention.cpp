#include "runtime/paged_attention.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/math.h"

namespace packdot {

PagedAttention::PagedAttention(const Device& device, std::shared_ptr<const PagePool> pool,
                               const KvOptions& options, int64_t tokens)
    : pool_(std::move(pool)) {
  if (pool_->shape().own_index.heads > 0)
    own_index_ = std::make_shared<OwnIndex>(device, pool_, tokens);
  const Shortlist& shortlist = options.shortlist;
  int64_t chosen = options.sparse;
  int64_t first = 1;
  int64_t last = 1;
  if (shortlist.pages > 0) {
    chosen = shortlist.pages;
    first = std::max<int64_t>(ceil_div(shortlist.sink, kPageTokens), pool_->sink_pages());
    last += ceil_div(shortlist.recent, kPageTokens);
  }
  const int64_t blocks = ceil_div(pool_->shape().pages, pool_->block_pages());
  const int64_t listed = first + chosen + last;
  if (chosen == 0) return;
  if (listed >= blocks) {
    warn("{} does nothing: it drops no block until the context is longer than {} tokens",
         options.sparse > 0 ? "sparse attention (--sparse)" : "the shortlist (--shortlist)",
         listed * pool_->block_pages() * kPageTokens);
    return;
  }

  const int heads = pool_->shape().kv_heads;
  top_blocks_ = {
      .heads = heads, .force_begin = static_cast<int>(first), .force_end = static_cast<int>(last)};
  relevance_ = device.allocate(DType::F32, heads * blocks, tokens);
  selected_ = device.allocate(DType::I32, tokens, heads * listed);
  if (!pool_->indexes()) return;
  const int64_t vectors = pool_->shape().index_heads();
  if (vectors > heads) part_scores_ = device.allocate(DType::F32, vectors * blocks, tokens);
  const ScalesShape scales = scales_shape(kIndexFormat, tokens, vectors);
  query_codes_ = device.allocate(DType::U8, tokens, vectors * kIndexBytes);
  query_scales_ = device.allocate(DType::U8, scales.rows, scales.cols);
}

void PagedAttention::add_upkeep(const PageTables& tables, int layer, const Tensor& k, bool fills,
                                std::vector<Op>& ops) const {
  if (fills) {
    ops.emplace_back(
        KvCompress{pool_->exact(layer), pool_->packed(layer), tables.sources, tables.targets});
  }
  if (query_codes_.tensor()) {
    ops.emplace_back(IndexAppend{k, tables.index_slots, pool_->index(layer), kIndexFormat});
  }
}

Attention& PagedAttention::add_attention(const PageTables& tables, int layer, const Tensor& q,
                                         const Tensor& y, std::vector<Op>& ops,
                                         const Tensor& index_queries) const {
  Attention attention = {.q = q,
                         .cache = pool_->exact(layer),
                         .page_table = tables.table,
                         .query_starts = tables.starts,
                         .lengths = tables.lengths,
                         .y = y,
                         .packed = pool_->packed(layer),
                         .packed_table = tables.packed_table,
                         .exact_pages = pool_->window_pages(),
                         .window = pool_->shape().sliding_window};
  if (own_index_) own_index_->add_choice(tables, layer, index_queries, attention, ops);
  if (selected_.tensor()) add_selection(tables, layer, attention, ops);
  return std::get<Attention>(ops.emplace_back(attention));
}

void PagedAttention::add_selection(const PageTables& tables, int layer, Attention& attention,
                                   std::vector<Op>& ops) const {
  const Tensor& q = attention.q;
  const auto first_rows = [&](const Tensor& buffer) { return buffer.slice_rows(0, q.rows); };
  const Tensor& all = relevance_;
  TopBlocks top = top_blocks_;
  top.scores = {all.memory, all.type, all.rows, q.rows};
  top.valid = tables.reach;
  top.y = attention.selected = first_rows(selected_);
  attention.block_pages = pool_->block_pages();
  if (pool_->indexes()) {
    // The queries of a KV head share a list, so their sum asks for all of them.
    const IndexVectors queries = {first_rows(query_codes_), first_rows(query_scales_)};
    const int parts = pool_->shape().index_parts();
    const auto summed = static_cast<int>(q.cols / pool_->shape().head_size / top.heads);
    ops.emplace_back(IndexQuantize{
        .x = q, .y = queries, .format = kIndexFormat, .summed = summed, .parts = parts});
    const Tensor scores =
        parts == 1 ? top.scores
                   : Tensor{part_scores_.tensor().memory, DType::F32, parts * all.rows, q.rows};
    ops.emplace_back(BlockScores{queries, pool_->index(layer), kIndexFormat, tables.starts,
                                 tables.index, scores, true});
    if (parts > 1) {
      // No key of a block scores above the sum of its best two halves.
      const int64_t each = all.rows / top.heads * q.rows;
      const Tensor halves = {scores.memory, DType::F32, top.heads, 2 * each};
      ops.emplace_back(WeightedSum{.x = halves.slice_cols(0, each),
                                   .y = {all.memory, DType::F32, top.heads, each},
                                   .z = halves.slice_cols(each, each)});
    }
  } else {
    ops.emplace_back(PageRelevance{q, attention.packed.bounds, top.heads, tables.packed_table,
                                   tables.starts, top.valid, top.scores});
  }
  ops.emplace_back(top);
}

}  // namespace packdot
