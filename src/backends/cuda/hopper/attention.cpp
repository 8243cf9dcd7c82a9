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
  return gpu.hopper() && pool_of(cache).aligned;
}

int step_splits(const Gpu& gpu, const Attention& op) {
  const int64_t wanted = 2 * int64_t{gpu.multiprocessors()} / (op.q.rows * op.cache.kv_heads);
  const int64_t rounds =
      ceil_div(keys_read(op), StepPlan{static_cast<int>(op.cache.head_size())}.keys());
  return static_cast<int>(std::clamp<int64_t>(std::min(wanted, rounds), 1, kMostClusterBlocks));
}

template <class Args>
void launch_flash_with(Launcher& launcher, int64_t blocks, const Args& attention) {
  constexpr int kBoxKeys = FlashPlan::kBoxKeys;
  const PagePool& pool = attention.pool;
  const auto map = [&](const Rows& rows) -> CUtensorMap {
    if (launcher.dry()) return {};
    const int64_t boxes = (pool.pages * pool.kv_heads << pool.page_shift) / kBoxKeys;
    return tensor_map({rows.data,
                       rows.pitch,
                       2,
                       {pool.head_size, kBoxKeys, boxes},
                       {kPanelBytes / 2, kBoxKeys},
                       true});
  };
  const FlashPlan plan = {pool.head_size, std::is_same_v<Args, PackedAttentionArgs>};
  launcher.launch(flash_kernel<Args>(pool.head_size),
                  {.blocks = blocks,
                   .threads = FlashPlan::kThreads,
                   .shared_bytes = plan.shared_bytes(),
                   .slices = plan.slices()},
                  {map(pool.keys), map(pool.values), attention});
}

}  // namespace

bool suits_flash(const Gpu& gpu, const Attention& op) {
  const FlashPlan plan = {static_cast<int>(op.cache.head_size())};
  const bool whole = is_tile_head_size(plan.head_size);
  Features accepted = kBatchFeatures.with({Feature::Window, Feature::Sinks});
  accepted.add(Feature::PackedPages, whole);
  // Narrower heads leave no registers for a mask.
  accepted.add(Feature::Mask, whole && plan.wide());
  return accepts(accepted, op) && (whole || is_column_head_size(plan.head_size)) &&
         suits_cache(gpu, op.cache) && op.cache.page_tokens >= FlashPlan::kBoxKeys &&
         rows_of(op.q).aligned() && rows_of(op.y).aligned();
}

void launch_flash(Launcher& launcher, const Attention& op, int64_t blocks,
                  const AttentionArgs& attention) {
  if (op.packed.keys) return launch_flash_with(launcher, blocks, with_packed_pages(op, attention));
  launch_flash_with(launcher, blocks, attention);
}

bool suits_step(const Gpu& gpu, const Attention& op) {
  constexpr Features kAccepted = {Feature::Step, Feature::Window, Feature::Sinks};
  if (!op.step) return false;
  const bool several = op.step->most_tokens > 1;
  if (!accepts(kAccepted.with({several ? Feature::StepOfSeveral : Feature::Unmasked}), op) ||
      !has_fusable_heads(op) || !is_tile_head_size(op.cache.head_size()) ||
      !suits_cache(gpu, op.cache))
    return false;
  // A cluster is too small to spread a long cache of a few heads over the device.
  constexpr int64_t kShortCache = 4096, kKeysForABlock = 256;
  const int64_t blocks = op.q.rows * op.cache.kv_heads * step_splits(gpu, op);
  // Each row reads the keys for itself, which only a short cache makes cheaper than two more
  // kernels.
  if (several) {
    return op.step->most_tokens <= StepPlan::kMostTokens && count_sequences(op) <= kWarp &&
           op.q.rows * keys_read(op) <= 4 * kShortCache;
  }
  return blocks >= gpu.multiprocessors() ||
         keys_read(op) <= std::max(kShortCache, kKeysForABlock * blocks);
}

void launch_step(Launcher& launcher, const Attention& op, const DecodeStep& step) {
  const PagePool pool = pool_of(op.cache);
  const int splits = step_splits(launcher.gpu(), op);
  launcher.launch(
      step_kernel(pool.head_size, step.most_tokens > 1),
      {op.q.rows * pool.kv_heads * splits, StepPlan::kWarps * kWarp, kHalfSharedBytes, splits},
      {.rope = rope_args_of(step.rope),
       .v = value_heads_of(step),
       .slots = step.append.slots.row<int32_t>(0),
       .pool = pool,
       .page_table = rows_of(op.page_table),
       .most_keys = most_keys_of(op),
       .window = window_of(op),
       .lengths = op.lengths.row<int32_t>(0),
       .query_starts = op.query_starts.row<int32_t>(0),
       .sequences = static_cast<int>(count_sequences(op)),
       .scale = score_scale(op),
       .splits = splits,
       .y = rows_of(op.y),
       .sinks = op.sinks.row<float>(0)});
  launcher.detail("head size {}, {} splits", pool.head_size, splits);
}

}  // namespace packdot::cuda
