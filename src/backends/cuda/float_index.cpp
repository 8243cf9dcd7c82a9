#include "backends/cuda/kernels/float_index.h"

#include <numbers>

#include "backends/cuda/launcher.h"
#include "backends/cuda/operands.h"
#include "core/check.h"

namespace packdot::cuda {

void encode(Launcher& launcher, const IndexScores& op) {
  using Args = IndexScoresArgs;
  constexpr int64_t kBlocksAtOnce = 4;
  const int64_t heads = op.q.cols / op.keys.cols, queries = op.q.rows * heads;
  const int64_t sequences = count_sequences(op);
  const PagePool pool = pool_of({op.keys, op.keys, 1, kBlockTokens});
  check(pool.aligned, "index_scores: cuda needs keys whose rows are 16-byte aligned");
  check(op.pooled == 0 || 16 % heads == 0, "index_scores: cuda sums 1, 2, 4, 8 or 16 heads, not {}",
        heads);
  check(queries + sequences <= kMostCount,
        "index_scores: {} queries exceed the limit of {} on cuda", queries, kMostCount);

  const int64_t blocks = std::min(op.pooled > 0 ? op.y.rows : op.y.rows / heads, kMostCount);
  const int64_t pages = op.pooled > 0 ? ceil_div(blocks * op.pooled, kBlockTokens) : blocks;
  const int64_t busy = std::max(ceil_div(queries, Args::kQueries), sequences);
  const int64_t splits =
      std::clamp<int64_t>(kBlocksAtOnce * launcher.gpu().multiprocessors() / busy, 1, pages);
  const int64_t tiles = queries / Args::kQueries + sequences + 1;
  const int size = pool.head_size > 128 ? 256 : 128;
  const AttentionArgs attention = {
      .q = rows_of(op.q),
      .heads_per_kv_head = static_cast<int>(heads),
      .pool = pool,
      .page_table = table_of(op.ragged.pages),
      .sequences = sequences_of(
          BlockScores{.query_starts = op.query_starts, .ragged = op.ragged, .causal = true},
          op.q.rows, kBlockTokens),
      .scale = std::numbers::ln2_v<float>,  // so that scores in units of log 2 are the products
      .tiles = static_cast<int>(tiles),
      .splits = static_cast<int>(splits),
      .out = {rows_of(op.y)}};
  launcher.launch(index_scores_kernel(size),
                  {tiles * splits, Args::kWarps * kWarp, Args::shared_bytes(size)},
                  {attention, op.pooled, static_cast<int>(blocks)});
}

void encode(Launcher& launcher, const BlockMask& op) {
  check(std::max(op.blocks.cols, op.y.cols) <= kMostCount,
        "block_mask: its rows exceed the limit of {} on cuda", kMostCount);
  launcher.launch(block_mask_kernel(), {op.y.rows, BlockMaskArgs::kThreads},
                  {.blocks = rows_of(op.blocks),
                   .listed = static_cast<int>(op.blocks.cols),
                   .valid = op.valid.row<int32_t>(0),
                   .block_tokens = op.block_tokens,
                   .y = rows_of(op.y),
                   .words = static_cast<int>(op.y.cols)});
}

}  // namespace packdot::cuda
