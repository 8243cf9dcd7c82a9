// Scores an index of floats, and turns the chosen blocks into a mask.
#include <cmath>

#include "backends/cpu/kernels.h"
#include "backends/cpu/multiply.h"
#include "ops/op.h"

PACKDOT_SIMD_BEGIN
namespace {

/// One token's scores for one page, whose first `count` keys it sees.
class PageScorer {
 public:
  PageScorer(const IndexScores& op, int64_t token, int64_t place, int64_t page, int64_t count)
      : op_(op),
        token_(token),
        place_(place),
        count_(count),
        first_row_(page >= 0 && page < op.keys.rows / kBlockTokens ? page * kBlockTokens : -1) {}

  void write_largest() {
    const int64_t blocks = op_.y.rows / heads();
    for (int64_t head = 0; head < heads() && place_ < blocks; ++head) {
      load_query(head);
      float best = -HUGE_VALF;
      for (int64_t key = 0; key < count_ && first_row_ >= 0; ++key)
        best = std::max(best, score(key));
      op_.y.row<float>(head * blocks + place_)[token_] = best;
    }
  }

  void write_sums() {
    const int64_t first = place_ * kBlockTokens / op_.pooled;
    const int64_t blocks = std::min(count_ / op_.pooled, op_.y.rows - first);
    float sums[kBlockTokens] = {};
    for (int64_t head = 0; head < heads() && first_row_ >= 0; ++head) {
      load_query(head);
      for (int64_t i = 0; i < blocks; ++i)
        sums[i] += std::max(score((i + 1) * op_.pooled - 1), 0.0F);
    }
    for (int64_t i = 0; i < blocks; ++i)
      op_.y.row<float>(first + i)[token_] = first_row_ < 0 ? -HUGE_VALF : sums[i];
  }

 private:
  int64_t heads() const { return op_.q.cols / op_.keys.cols; }

  void load_query(int64_t head) {
    const int64_t size = op_.keys.cols;
    copy(row_of(op_.q, token_).slice(head * size, size), row_of(query_, size));
  }

  HWY_INLINE float score(int64_t key) const {
    return inner_product({op_.keys.row(first_row_ + key), DType::F16, op_.keys.cols}, query_);
  }

  const IndexScores& op_;
  int64_t token_;
  int64_t place_;
  int64_t count_;
  int64_t first_row_;  ///< -1 outside the pool
  float query_[kMaxIndexHeadSize] = {};
};

}  // namespace

void run(const IndexScores& op, Worker& worker) {
  const int32_t* const starts = op.query_starts.row<int32_t>(0);
  int64_t longest = 0;
  for (int64_t s = 0; s + 1 < op.query_starts.cols; ++s)
    longest = std::max(longest, keys_of(op, s).length);
  // A thread's neighbouring tasks share a page.
  for (const int64_t task : worker.share(ceil_div(longest, kBlockTokens) * op.q.rows)) {
    const int64_t place = task / op.q.rows, token = task % op.q.rows;
    const int64_t s = sequence_at(op.query_starts, token);
    if (s < 0) continue;
    const KeyRun keys = keys_of(op, s);
    const int64_t later = std::max<int64_t>(starts[s + 1] - 1 - token, 0);
    const int64_t count =
        std::min<int64_t>(keys.length - later - place * kBlockTokens, kBlockTokens);
    if (count <= 0) continue;
    PageScorer scorer(op, token, place, keys.page(op.ragged.pages, place), count);
    op.pooled > 0 ? scorer.write_sums() : scorer.write_largest();
  }
}

void run(const BlockMask& op, Worker& worker) {
  const uint32_t one_block = ~0U >> (32 - op.block_tokens);
  for (const int64_t m : worker.share(op.y.rows)) {
    auto* const words = op.y.row<uint32_t>(m);
    const int64_t open = int64_t{op.valid.row<int32_t>(0)[m]} * op.block_tokens;
    for (int64_t i = 0; i < op.y.cols; ++i)
      words[i] = static_cast<uint32_t>(~0ULL << std::clamp<int64_t>(open - 32 * i, 0, 32));
    for (const int64_t block : std::span(op.blocks.row<int32_t>(m), op.blocks.cols)) {
      const int64_t key = block * op.block_tokens;
      if (key >= 0 && key / 32 < op.y.cols) words[key / 32] |= one_block << key % 32;
    }
  }
}

PACKDOT_SIMD_END
