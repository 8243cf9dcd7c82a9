#include "runtime/page_tables.h"

#include <algorithm>

#include "core/math.h"

namespace packdot {
namespace {

int32_t* data(const Tensor& tensor) { return tensor.row<int32_t>(0); }

/// Sequences beyond the growths get no keys.
void list_index_pages(std::span<const Growth> growths, const RaggedPages& index) {
  int32_t* const keys = data(index.key_starts);
  int32_t* const entries = data(index.page_starts);
  keys[0] = entries[0] = 0;
  for (int64_t s = 0; s + 1 < index.key_starts.cols; ++s) {
    keys[s + 1] = keys[s];
    entries[s + 1] = entries[s];
    if (s >= std::ssize(growths)) continue;
    const PageList& pages = *growths[s].pages;
    std::ranges::copy(pages.index(), data(index.pages) + entries[s]);
    keys[s + 1] += static_cast<int32_t>(pages.tokens());
    entries[s + 1] += static_cast<int32_t>(pages.index().size());
  }
}

}  // namespace

PageTables::PageTables(const PagePool& pool, int64_t tokens, int64_t sequences, IndexArena& arena,
                       int64_t pages) {
  if (pages == 0) pages = pool.shape().pages;
  const bool packed = pool.compresses();
  const bool indexed = pool.indexes();
  const int64_t filled = packed ? std::min(tokens, tokens / kPageTokens + sequences) : 0;
  positions = arena.take(tokens);
  slots = arena.take(tokens);
  sources = arena.take(filled);
  targets = arena.take(filled);
  reach = arena.take(packed || indexed ? tokens : 0);
  index_slots = arena.take(indexed ? tokens : 0);
  const int pooled = pool.shape().own_index.pooled;
  pooled_slots = arena.take(pooled * tokens);
  pooled_positions = arena.take(pooled > 0 ? tokens : 0);
  starts = arena.take(sequences + 1);
  lengths = arena.take(sequences);
  if (indexed) {
    index = {arena.take(sequences + 1), arena.take(sequences + 1),
             arena.take(sequences * ceil_div(pages, kBlockPages))};
  }
  const Tensor tables = arena.take(packed ? 2 * pages : pages, sequences);
  table = tables.slice_cols(0, pages);
  if (packed) packed_table = tables.slice_cols(pages, pages);
}

const int32_t* PageTables::fill(const PagePool& pool, std::span<const Growth> growths) const {
  // -1 keeps padding rows out of the cache.
  std::fill(data(slots), data(starts), -1);
  std::fill_n(data(positions), positions.cols, 0);
  std::fill_n(data(lengths), lengths.cols, 0);

  int32_t row = 0;
  int64_t filled = 0;
  int32_t* end = data(table);
  for (int64_t s = 0; s < std::ssize(growths); ++s) {
    data(starts)[s] = row;
    if (growths[s].pages == nullptr) {
      row += static_cast<int32_t>(growths[s].tokens);
      continue;
    }
    const PageList& pages = *growths[s].pages;
    auto position = static_cast<int32_t>(pages.tokens() - growths[s].tokens);
    for (; position < pages.tokens(); ++row) {
      const int32_t place = position / kPageTokens;
      data(positions)[row] = position;
      data(slots)[row] = pages.slot_of(position);
      if (reach.cols > 0) data(reach)[row] = place / pool.block_pages() + 1;
      if (pool.indexes()) data(index_slots)[row] = pages.index_slot_of(position);
      if (pooled_slots.cols > 0) fill_pooled(row, position);
      if (++position % kPageTokens == 0 && pages.packed()[place] >= 0) {
        data(sources)[filled] = pages.exact()[place];
        data(targets)[filled++] = pages.packed()[place];
      }
    }
    data(lengths)[s] = position;
    end = std::ranges::copy(pages.exact(), table.row<int32_t>(s)).out;
    if (packed_table) end = std::ranges::copy(pages.packed(), packed_table.row<int32_t>(s)).out;
  }
  std::fill(data(starts) + growths.size(), data(lengths), row);
  if (pool.indexes()) list_index_pages(growths, index);
  return end;
}

void PageTables::fill_pooled(int32_t row, int32_t position) const {
  const auto size = static_cast<int32_t>(pooled_slots.cols / slots.cols);
  data(reach)[row] = (position + 1) / size;
  if ((position + 1) % size != 0) return;
  data(pooled_positions)[row] = position + 1 - size;
  for (int32_t i = 0; i < size; ++i)
    data(pooled_slots)[i * slots.cols + row] = data(index_slots)[row] + 1 - size + i;
}

PageTables PageTables::section(int64_t first, const Tensor& own_starts) const {
  const int64_t count = own_starts.cols - 1;
  PageTables part = *this;
  part.starts = own_starts;
  part.lengths = lengths.slice_cols(first, count);
  part.table = table.slice_rows(first, count);
  if (packed_table) part.packed_table = packed_table.slice_rows(first, count);
  return part;
}

}  // namespace packdot
