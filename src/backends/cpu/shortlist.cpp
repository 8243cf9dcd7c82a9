// Choosing the pages that a query attends to.
#include <algorithm>
#include <bit>
#include <functional>

#include "backends/cpu/kernels.h"
#include "backends/cpu/multiply.h"
#include "ops/op.h"

PACKDOT_SIMD_BEGIN

namespace {

/// Orders blocks by score, and those of equal scores by their numbers, backwards.
uint64_t rank_of(float score, int64_t block) {
  // Adding 0 turns -0 into +0.
  const auto bits = std::bit_cast<uint32_t>(std::isnan(score) ? -HUGE_VALF : score + 0.0F);
  const uint32_t ordered = bits >> 31 == 0 ? bits | 0x80000000U : ~bits;
  return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(block);
}

}  // namespace

void run(const PageRelevance& op, Worker& worker) {
  const int64_t size = op.bounds.cols / 2;
  const int64_t width = op.q.cols / op.kv_heads;
  const int64_t pages = op.bounds.rows / op.kv_heads;
  const int64_t places = op.page_table.cols;
  for (const int64_t task : worker.share(op.kv_heads * op.q.rows)) {
    const int64_t head = task / op.q.rows;
    const int64_t m = task % op.q.rows;
    // The queries' negative parts meet the least keys, and their positive parts the greatest.
    float parts[2 * kMaxHeadSize + kLanes] = {};
    for (int64_t first = head * width; first < (head + 1) * width; first += size) {
      const Row query = row_of(op.q, m).slice(first, size);
      for (int64_t d = 0; d < size; d += kLanes) {
        store(load(parts + d) + hn::Min(query.get(d), splat(0)), parts + d);
        store(load(parts + size + d) + hn::Max(query.get(d), splat(0)), parts + size + d);
      }
    }
    const int64_t sequence = sequence_at(op.query_starts, m);
    const int64_t valid = std::min<int64_t>(places, op.valid.row<int32_t>(0)[m]);
    for (int64_t place = 0; place < valid; ++place) {
      const int64_t page = sequence < 0 ? -1 : op.page_table.row<int32_t>(sequence)[place];
      op.y.row<float>(head * places + place)[m] =
          page < 0 || page >= pages
              ? HUGE_VALF
              : inner_product(row_of(op.bounds, page * op.kv_heads + head), parts);
    }
  }
}

void reserve(const TopBlocks& op, Workspace& workspace) {
  workspace.own<uint64_t>(op.scores.rows / op.heads);
}

void run(const TopBlocks& op, Worker& worker, Workspace& workspace) {
  const int64_t blocks = op.scores.rows / op.heads;
  const int64_t k = op.y.cols / op.heads;
  auto* const ranks = workspace.own<uint64_t>(blocks);
  for (const int64_t task : worker.share(op.heads * op.y.rows)) {
    const int64_t head = task / op.y.rows;
    const int64_t m = task % op.y.rows;
    const int64_t valid =
        op.valid ? std::clamp<int64_t>(op.valid.row<int32_t>(0)[m], 0, blocks) : blocks;
    // Pruning now and then raises a floor, below which a block costs one comparison.
    int64_t count = 0;
    uint64_t floor = 0;
    const auto prune = [&] {
      if (count <= k) return;
      std::nth_element(ranks, ranks + k, ranks + count, std::greater());
      floor = ranks[count = k];
    };
    for (int64_t block = 0; block < valid; ++block) {
      const bool forced = block < op.force_begin || block >= valid - op.force_end;
      const uint64_t rank = rank_of(op.scores.row<float>(head * blocks + block)[m], block) |
                            (forced ? ~uint64_t{0} << 32 : 0);
      if (rank < floor) continue;
      ranks[count++] = rank;
      if (count == 2 * k + 16) prune();
    }
    prune();
    int32_t* const list = op.y.row<int32_t>(m) + head * k;
    for (int64_t i = 0; i < k; ++i) list[i] = i < count ? static_cast<int32_t>(~ranks[i]) : -1;
    std::sort(list, list + count);
  }
}

PACKDOT_SIMD_END
