#include "backends/cuda/hopper/attention.h"

#include "backends/cuda/hopper/tensor_map.h"
#include "backends/cuda/kernels/token_attention.h"
#include "backends/cuda/operands.h"
#include "backends/cuda/page_sources.h"
#include "backends/cuda/token_attention.h"
#include "ops/op.h"

namespace packdot::cuda {
namespace {

static_assert(StepPlan::kMostQueries == TokenPlan::kQueries, "both take the same steps");

bool suits_cache(const Gpu& gpu, const KvPages& cache) {
  return gpu.hopper() && (cache.head_size() == 64 || cache.head_size() == 128) &&
         pool_of(cache).aligned;
}

int step_splits(const Gpu& gpu, const Attention& op) {
  const int64_t wanted = 2 * int64_t{gpu.multiprocessors()} / (op.q.rows * op.cache.kv_heads);
  const int64_t rounds = ceil_div(most_keys_of(op), StepPlan::kKeys);
  return static_cast<int>(std::clamp<int64_t>(std::min(wanted, rounds), 1, kMostClusterBlocks));
}

/// Flash undoes turbo3's rotation within a thread, which holds 32 channels.
PageSource flash_source(const Attention& op) {
  PageSource packed = packed_source(op);
  for (PageSide* side : {&packed.keys, &packed.values}) {
    if (side->reading.rotated > 32) side->reading = {};
  }
  return packed;
}

}  // namespace

bool suits_flash(const Gpu& gpu, const Attention& op) {
  if (!suits_cache(gpu, op.cache) || !rows_of(op.y).aligned()) return false;
  if (!op.packed.keys) return op.cache.page_tokens >= FlashPlan::kBoxKeys;
  // A page that is decoded quickly for each token beats one that is decoded slowly for all.
  return op.cache.page_tokens == kCodedPageTokens &&
         (!is_slow(flash_source(op)) || !reads_whole_pages(op));
}

void launch_flash(Encoder& encoder, const Attention& op, int64_t blocks,
                  const AttentionArgs& attention) {
  constexpr int kBoxKeys = FlashPlan::kBoxKeys;
  const PagePool& pool = attention.pool;
  const auto map = [&](const Rows& rows) -> CUtensorMap {
    if (encoder.dry()) return {};
    const int64_t boxes = (pool.pages * pool.kv_heads << pool.page_shift) / kBoxKeys;
    return tensor_map({rows.data,
                       rows.pitch,
                       2,
                       {pool.head_size, kBoxKeys, boxes},
                       {kPanelBytes / 2, kBoxKeys},
                       true});
  };
  const Grid grid = {blocks, FlashPlan::kThreads, FlashPlan::shared_bytes(pool.head_size)};
  const FlashArgs args = {map(pool.keys), map(pool.values), attention};
  const PageSource packed = flash_source(op);
  if (op.packed.keys) {
    const int exact_pages = std::min(op.exact_pages, attention.most_keys / kCodedPageTokens);
    encoder.launch(packed_flash_kernel(pool.head_size), grid, {args, packed, exact_pages});
  } else {
    encoder.launch(flash_kernel(pool.head_size), grid, args);
  }
  encoder.detail("head size {}, {} queries, {} splits{}", pool.head_size, FlashPlan::kQueries,
                 attention.splits, describe_packed(packed));
}

bool suits_step(const Gpu& gpu, const Attention& op) {
  if (!is_fusable_step(op) || !suits_cache(gpu, op.cache) || op.lse || op.packed.keys) return false;
  // A cluster is too small to spread a long cache of a few heads over the device.
  constexpr int kLongCache = 4096;
  const int64_t blocks = op.q.rows * op.cache.kv_heads * step_splits(gpu, op);
  return blocks >= gpu.multiprocessors() / 3 || most_keys_of(op) <= kLongCache;
}

void launch_step(Encoder& encoder, const Attention& op, const DecodeStep& step) {
  const PagePool pool = pool_of(op.cache);
  const int splits = step_splits(encoder.gpu(), op);
  encoder.launch(
      step_kernel(pool.head_size),
      {op.q.rows * pool.kv_heads * splits, StepPlan::kWarps * kWarp, kHalfSharedBytes, splits},
      {.rope = rope_args_of(step.rope),
       .v = rows_of(step.append.v),
       .slots = step.append.slots.row<int32_t>(0),
       .pool = pool,
       .page_table = rows_of(op.page_table),
       .most_keys = most_keys_of(op),
       .lengths = op.lengths.row<int32_t>(0),
       .scale = score_scale(op),
       .splits = splits,
       .y = rows_of(op.y)});
  encoder.detail("head size {}, {} splits", pool.head_size, splits);
}

}  // namespace packdot::cuda
