#include "backends/reference/kernels.h"
#include "ops/op.h"

namespace packdot::reference {
namespace {

void score_token(const IndexScores& op, int64_t s, int64_t m) {
  const KeyRun keys = keys_of(op, s);
  const int64_t later = index_at(op.query_starts, s + 1) - 1 - m;
  const int64_t visible = std::max<int64_t>(keys.length - later, 0);
  const int64_t size = op.keys.cols, heads = op.q.cols / size;
  const std::vector<double> q = get_row(op.q, m);
  const auto score = [&](int64_t head, int64_t key) {
    const int64_t page = keys.page(op.ragged.pages, key / kBlockTokens);
    if (page < 0 || page >= op.keys.rows / kBlockTokens) return -HUGE_VAL;
    return dot(get_row(op.keys, page * kBlockTokens + key % kBlockTokens),
               std::span(q).subspan(head * size));
  };
  if (op.pooled > 0) {
    for (int64_t block = 0; block < std::min(visible / op.pooled, op.y.rows); ++block) {
      double total = 0;
      for (int64_t head = 0; head < heads; ++head) {
        const double own = score(head, (block + 1) * op.pooled - 1);
        total += own == -HUGE_VAL ? own : std::max(own, 0.0);
      }
      set(op.y, block, m, total);
    }
    return;
  }
  const int64_t blocks = op.y.rows / heads;
  for (int64_t head = 0; head < heads; ++head) {
    for (int64_t first = 0; first < std::min(visible, blocks * kBlockTokens);
         first += kBlockTokens) {
      double best = -HUGE_VAL;
      for (int64_t key = first; key < std::min(first + kBlockTokens, visible); ++key)
        best = std::max(best, score(head, key));
      set(op.y, head * blocks + first / kBlockTokens, m, best);
    }
  }
}

}  // namespace

void run(const IndexScores& op, int /*threads*/) {
  for (int64_t m = 0; m < op.q.rows; ++m) {
    if (const int64_t s = sequence_of(op.query_starts, m); s >= 0) score_token(op, s, m);
  }
}

void run(const BlockMask& op, int /*threads*/) {
  for (int64_t m = 0; m < op.y.rows; ++m) {
    const std::span blocks(op.blocks.row<int32_t>(m), op.blocks.cols);
    auto* const words = op.y.row<uint32_t>(m);
    std::fill_n(words, op.y.cols, 0);
    for (int64_t key = 0; key < 32 * op.y.cols; ++key) {
      const int64_t block = key / op.block_tokens;
      if (block >= index_at(op.valid, m) || std::ranges::count(blocks, block) > 0)
        words[key / 32] |= 1U << key % 32;
    }
  }
}

}  // namespace packdot::reference
