#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/own_index.h"

namespace packdot {

/// The ops with which a layer keeps up a PagePool and attends to it, and their memory.
class PagedAttention {
 public:
  /// `tokens` is the most in one pass.
  PagedAttention(const Device& device, std::shared_ptr<const PagePool> pool,
                 const KvOptions& options, int64_t tokens);

  /// Whether a shortlist or an index can leave anything out.
  bool selects() const { return selected_.tensor() || own_index_; }

  /// Only if the pool has one.
  const OwnIndex& own_index() const { return *own_index_; }

  /// Adds what follows the KvAppend of `k`. Unless the pass `fills` a page, none is compressed.
  void add_upkeep(const PageTables& tables, int layer, const Tensor& k, bool fills,
                  std::vector<Op>& ops) const;
  /// Adds the ops that choose blocks, if any, and last the Attention, which it also returns. A
  /// pool with the model's own index needs the queries that OwnIndex::add_heads has turned.
  Attention& add_attention(const PageTables& tables, int layer, const Tensor& q, const Tensor& y,
                           std::vector<Op>& ops, const Tensor& index_queries = {}) const;

 private:
  void add_selection(const PageTables& tables, int layer, Attention& attention,
                     std::vector<Op>& ops) const;

  std::shared_ptr<const PagePool> pool_;
  std::shared_ptr<const OwnIndex> own_index_;
  TopBlocks top_blocks_;  ///< without operands
  Buffer relevance_;      ///< these two only if blocks are chosen
  Buffer selected_;
  Buffer query_codes_;  ///< these two only if an index chooses them
  Buffer query_scales_;
  Buffer part_scores_;  ///< only if a head has two index vectors
};

}  // namespace packdot
