#include "backends/cuda/column_attention.h"

#include "backends/cuda/hopper/flash.h"
#include "backends/cuda/kernels/column_attention.h"
#include "backends/cuda/operands.h"
#include "backends/cuda/page_sources.h"
#include "backends/cuda/splits.h"
#include "core/check.h"

namespace packdot::cuda {
namespace {

void check_accepted(const Attention& op) {
  constexpr Features kAccepted =
      kBatchFeatures.with({Feature::Window, Feature::PackedPages, Feature::Sinks});
  const Features beyond = features_of(op).without(kAccepted);
  check(beyond.empty(), "attention: for heads of over {}, cuda has no kernel with {}",
        kWidestTileHead, beyond.names());
  const int tokens = op.cache.page_tokens;
  check(
      pool_of(op.cache).aligned && rows_of(op.y).aligned() &&
          (op.packed.keys ? tokens == kCodedPageTokens && is_column_head_size(op.cache.head_size())
                          : tokens >= ColumnShape::kKeys),
      "attention: for heads of over {}, cuda needs aligned rows and pages of at least {} tokens; "
      "compressed pages must have {} tokens, and heads of 512 or 576",
      kWidestTileHead, ColumnShape::kKeys, kCodedPageTokens);
}

}  // namespace

void launch_column_attention(Launcher& launcher, const Attention& op) {
  // One sequence has too few KV heads to fill the device with as few splits as narrower heads take.
  constexpr int64_t kMostColumnSplits = int64_t{4} * kMostSplits, kKeysForASplit = 128;
  check_accepted(op);
  const ColumnShape shape = {op.cache.head_size() > 512 ? 576 : 512, has_few_queries(op)};
  const int64_t sequences = count_sequences(op);
  const bool flash = !shape.few_queries && suits_flash(launcher.gpu(), op);
  const int block_queries = flash ? FlashPlan::kQueries : shape.queries();
  const int slices = flash ? FlashPlan{shape.head_size}.slices() : 1;
  const int64_t busy = slices * std::max(ceil_div(queries_of(op), block_queries), sequences);
  const int resident = std::min(shape.resident(), launcher.gpu().blocks_with(shape.shared_bytes()));
  const int64_t at_once = int64_t{resident} * launcher.gpu().multiprocessors();
  const int64_t splits = std::clamp<int64_t>(
      std::min(at_once / (busy * op.cache.kv_heads), ceil_div(keys_read(op), kKeysForASplit)), 1,
      kMostColumnSplits);
  const AttentionArgs args =
      attention_args(launcher, op, queries_of(op) / block_queries + sequences + 1, splits);
  const Grid grid = {args.tiles * splits * op.cache.kv_heads, shape.warps() * kWarp,
                     shape.shared_bytes()};
  if (flash) {
    launch_flash(launcher, op, grid.blocks, args);
  } else if (op.packed.keys) {
    launcher.launch(column_attention_kernel<PackedAttentionArgs>(shape), grid,
                    with_packed_pages(op, args));
  } else {
    launcher.launch(column_attention_kernel<AttentionArgs>(shape), grid, args);
  }
  launcher.detail("head size {}, {} queries, {} splits{}", shape.head_size, block_queries, splits,
                  describe_packed(tile_source(op)));
  merge_splits(launcher, op, args);
}

}  // namespace packdot::cuda
