#include "backends/cuda/hopper/flash.h"

#include "backends/cuda/hopper/tensor_map.h"
#include "backends/cuda/operands.h"
#include "backends/cuda/page_sources.h"
#include "ops/op.h"

namespace packdot::cuda {
namespace {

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
  const FlashPlan plan = {pool.head_size, std::is_same_v<Args, PackedAttentionArgs>,
                          std::is_same_v<Args, PersistentAttentionArgs>};
  launcher.launch(flash_kernel<Args>(pool.head_size),
                  {.blocks = blocks,
                   .threads = FlashPlan::kThreads,
                   .shared_bytes = plan.shared_bytes(),
                   .slices = plan.slices()},
                  {map(pool.keys), map(pool.values), attention});
}

/// For more than one wave of tiles, whose stages of keys can all be counted in 32 bits.
bool suits_persistent(const Gpu& gpu, const Attention& op, const AttentionArgs& attention) {
  const FlashPlan plan = {attention.pool.head_size};
  const int64_t tiles = op.cache.kv_heads * ceil_div(queries_of(op), FlashPlan::kQueries);
  return !op.causal && count_sequences(op) == 1 && attention.splits == 1 && !plan.wide() &&
         tiles > gpu.multiprocessors() &&
         tiles * ceil_div(most_keys_of(op), plan.keys()) <= kMostCount / 4;
}

void launch_persistent(Launcher& launcher, const AttentionArgs& attention) {
  using Args = PersistentAttentionArgs;
  const int64_t blocks = launcher.gpu().multiprocessors(), warps = blocks * FlashPlan::kWarps;
  const Rows& q = attention.q;
  const int size = attention.pool.head_size;
  Args args = {attention, launcher.take_workspace<float4>(warps * Args::quads(size) * kWarp),
               launcher.take_workspace<uint64_t>(warps),
               q.type == DType::F16 && attention.heads_per_kv_head == 1 && attention.scale > 0};
  if (args.copies_queries && !launcher.dry()) {
    args.queries =
        tensor_map({q.data,
                    q.pitch,
                    2,
                    {int64_t{attention.pool.kv_heads} * size, attention.sequences.tokens},
                    {kPanelBytes / 2, FlashPlan::kQueries},
                    true});
  }
  launch_flash_with(launcher, blocks, args);
  launcher.detail("persistent");
}

}  // namespace

bool suits_flash(const Gpu& gpu, const Attention& op) {
  const FlashPlan plan = {static_cast<int>(op.cache.head_size())};
  const bool whole = is_tile_head_size(plan.head_size);
  Features accepted = kBatchFeatures.with({Feature::Window, Feature::Sinks});
  accepted.add(Feature::PackedPages, whole);
  // Narrower heads leave no registers for a mask.
  accepted.add(Feature::Mask, whole && plan.wide());
  return accepts(accepted, op) && (whole || is_column_head_size(plan.head_size)) && gpu.hopper() &&
         pool_of(op.cache).aligned && op.cache.page_tokens >= FlashPlan::kBoxKeys &&
         rows_of(op.q).aligned() && rows_of(op.y).aligned();
}

void launch_flash(Launcher& launcher, const Attention& op, int64_t blocks,
                  const AttentionArgs& attention) {
  if (op.packed.keys) return launch_flash_with(launcher, blocks, with_packed_pages(op, attention));
  if (suits_persistent(launcher.gpu(), op, attention))
    return launch_persistent(launcher, attention);
  launch_flash_with(launcher, blocks, attention);
}

}  // namespace packdot::cuda
