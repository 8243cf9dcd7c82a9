// The index operands with which one pass writes and reads a PagePool.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/page_pool.h"

namespace packdot {

/// Lays index operands side by side, so that one upload serves them all.
class IndexArena {
 public:
  /// With no memory, it only finds the size.
  explicit IndexArena(void* memory = nullptr) : memory_(memory) {}

  Tensor take(int64_t count, int64_t lines = 1) {
    const Tensor taken = {memory_, DType::I32, lines, count, count, size_of(DType::I32) * size_};
    size_ += lines * count;
    return taken;
  }
  int64_t size() const { return size_; }

 private:
  void* memory_;
  int64_t size_ = 0;
};

/// The last tokens of a sequence, which a pass writes.
struct Growth {
  const PageList* pages;  ///< null for padding between sequences, which an index cannot have
  int64_t tokens;
};

struct PageTables {
  /// The counts may include padding. The tables come last in the arena, and are `pages` wide, or if
  /// that is 0 as wide as a sequence may be.
  PageTables(const PagePool& pool, int64_t tokens, int64_t sequences, IndexArena& arena,
             int64_t pages = 0);

  /// Fills them in, where they lie in host memory. Returns the end of what has to be uploaded: the
  /// rest lies beyond every length.
  const int32_t* fill(const PagePool& pool, std::span<const Growth> growths) const;
  /// For attention over some of the sequences, whose `starts` count from their own first row.
  PageTables section(int64_t first, const Tensor& own_starts) const;

  Tensor positions, slots, starts, lengths, table, packed_table;
  Tensor sources, targets;  ///< of the pages that the pass fills
  Tensor reach;  ///< the number of blocks up to each token's own, or of whole pooled ones
  Tensor index_slots;
  RaggedPages index;
  // For an index that pools keys. Only a token that completes a block has entries other than -1.
  Tensor pooled_slots;      ///< for each token of the block, a run with the slots of all tokens
  Tensor pooled_positions;  ///< where the block starts

 private:
  void fill_pooled(int32_t row, int32_t position) const;
};

}  // namespace packdot
