#include "backends/cuda/kernels/attention.h"

#include "backends/cuda/column_attention.h"
#include "backends/cuda/hopper/by_block.h"
#include "backends/cuda/hopper/flash.h"
#include "backends/cuda/kernels/token_attention.h"
#include "backends/cuda/launcher.h"
#include "backends/cuda/operands.h"
#include "backends/cuda/page_sources.h"
#include "backends/cuda/splits.h"
#include "backends/cuda/step.h"
#include "backends/cuda/token_attention.h"
#include "core/check.h"
#include "ops/op.h"

namespace packdot::cuda {
namespace {

bool suits_packed_tiles(const Attention& op) {
  return is_tile_head_size(op.cache.head_size()) && !has_few_queries(op) && decodes_for_many(op);
}

constexpr Features kTilesAccept =
    kBatchFeatures.with({Feature::Window, Feature::PackedPages, Feature::Sinks, Feature::Mask});
constexpr Features kListedTilesAccept = kBatchFeatures.with({Feature::Lists, Feature::Sinks});

bool suits_tiles(const Attention& op) {
  const bool many_heads = heads_per_kv_head(op) > TokenPlan::kQueries;
  if (op.selected) return accepts(kListedTilesAccept, op) && many_heads;
  if (!accepts(kTilesAccept, op)) return false;
  if (op.mask && has_few_queries(op)) return false;  // a lone token can skip the keys that it hides
  if (op.packed.keys) return suits_packed_tiles(op);
  return many_heads || op.q.rows > count_sequences(op);
}

/// A block takes the queries of several tokens, or 16 that share a list.
void launch_tiles(Launcher& launcher, const Attention& op) {
  const bool few = op.selected || has_few_queries(op);
  const auto size = static_cast<int>(op.cache.head_size());
  const int index = op.packed.keys ? packed_attention_shape(size) : attention_shape(size, few);
  const AttentionShape& shape = kAttentionShapes[index];
  const bool flash = !few && suits_flash(launcher.gpu(), op);
  const int block_queries = flash ? FlashPlan::kQueries : shape.queries();
  const int stage_keys = flash ? FlashPlan{size}.keys() : shape.keys;
  const int64_t queries = queries_of(op);
  const int64_t sequences = count_sequences(op);

  // Lengths are known only on the device, so the keys are split for the longest they may be.
  const int64_t tiles = op.selected ? op.q.rows * ceil_div(heads_per_kv_head(op), block_queries)
                                    : queries / block_queries + sequences + 1;
  const int64_t busy = op.selected ? tiles : std::max(ceil_div(queries, block_queries), sequences);
  const int resident =
      std::min(launcher.gpu().blocks_with(shape.shared_bytes()), shape.query_warps > 4 ? 1 : 2);
  const int64_t at_once = int64_t{flash ? 1 : resident} * launcher.gpu().multiprocessors();
  const int64_t splits = std::clamp<int64_t>(
      std::min(at_once / (busy * op.cache.kv_heads), ceil_div(keys_read(op), stage_keys)), 1,
      kMostSplits);
  const AttentionArgs args = attention_args(launcher, op, tiles, splits);
  const int64_t blocks = args.tiles * splits * op.cache.kv_heads;
  const Grid grid = {blocks, shape.threads(), shape.shared_bytes()};
  if (flash) {
    launch_flash(launcher, op, blocks, args);
  } else if (op.selected) {
    launcher.launch(listed_attention_kernel(shape.head_size), grid, {args, block_lists(op)});
  } else if (op.packed.keys) {
    launcher.launch(packed_attention_kernel(shape.head_size), grid, with_packed_pages(op, args));
  } else {
    launcher.launch(attention_kernel(index), grid, args);
  }
  launcher.detail("head size {}, {} queries, {} splits{}{}", shape.head_size, block_queries, splits,
                  describe_packed(tile_source(op)), args.pool.aligned ? "" : kUnalignedCache);
  merge_splits(launcher, op, args);
}

}  // namespace

void encode(Launcher& launcher, const Attention& op) {
  const int64_t count = queries_of(op) + count_sequences(op);
  check(count <= kMostCount, "attention: {} queries exceed the limit of {} on cuda", count,
        kMostCount);
  if (op.cache.head_size() > kWidestTileHead) return launch_column_attention(launcher, op);
  if (suits_step(launcher.gpu(), op)) return launch_step(launcher, op, *op.step);
  if (suits_by_block(launcher.gpu(), op)) return launch_by_block(launcher, op);
  if (suits_tiles(op)) return launch_tiles(launcher, op);
  launch_token_attention(launcher, op);
  if (const Features beyond = features_of(op).without(kTilesAccept);
      !has_few_queries(op) && !beyond.empty()) {
    launcher.detail("general kernel, for: {}", beyond.names());
  }
}

}  // namespace packdot::cuda
