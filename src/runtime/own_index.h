#pragma once

#include <memory>

#include "runtime/page_tables.h"

namespace packdot {

/// The ops with which a layer keeps up the index that its model was trained with, and chooses keys
/// by it, and their memory.
class OwnIndex {
 public:
  /// `tokens` is the most in one pass.
  OwnIndex(const Device& device, std::shared_ptr<const PagePool> pool, int64_t tokens);

  /// `heads` has the index's queries and keys as they were projected, and no positions. Turns the
  /// first, and stores the second.
  void add_heads(const PageTables& tables, int layer, QkNormRope heads, std::vector<Op>& ops) const;
  /// Limits the attention to what those queries choose.
  void add_choice(const PageTables& tables, int layer, const Tensor& q, Attention& attention,
                  std::vector<Op>& ops) const;

 private:
  void add_pooled_keys(const PageTables& tables, int layer, const QkNormRope& heads,
                       std::vector<Op>& ops) const;
  KvAppend append(int layer, const Tensor& keys, const Tensor& slots) const;

  std::shared_ptr<const PagePool> pool_;
  IndexSpec spec_;
  Buffer scores_;
  Buffer chosen_;
  Buffer gathered_;  ///< these two only if it pools keys
  Buffer mask_;
  Buffer query_codes_;  ///< these two only in FP4
  Buffer query_scales_;
};

}  // namespace packdot
