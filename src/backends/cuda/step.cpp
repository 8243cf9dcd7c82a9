#include "backends/cuda/step.h"

#include "backends/cuda/kernels/step.h"
#include "backends/cuda/kernels/token_attention.h"
#include "backends/cuda/operands.h"
#include "backends/cuda/page_sources.h"
#include "backends/cuda/token_attention.h"
#include "ops/op.h"

namespace packdot::cuda {
namespace {

static_assert(StepPlan::kMostQueries == TokenPlan::kQueries, "both take the same steps");

int step_shared_bytes(const Gpu& gpu) {
  return std::min(kHalfSharedBytes, gpu.most_shared_bytes());
}

int step_splits(const Gpu& gpu, const Attention& op) {
  const int64_t at_once = int64_t{gpu.blocks_with(step_shared_bytes(gpu))} * gpu.multiprocessors();
  const int64_t wanted = at_once / (op.q.rows * op.cache.kv_heads);
  const int64_t rounds =
      ceil_div(keys_read(op), StepPlan{static_cast<int>(op.cache.head_size())}.keys());
  return static_cast<int>(std::clamp<int64_t>(std::min(wanted, rounds), 1, StepPlan::kMostSplits));
}

bool suits_compact(const Gpu& gpu, const Attention& op) {
  const auto is_compact = [](const PageSide& side, bool per_channel) {
    const PageFormat format = {
        .mode = PageMode::Affine, .bits = 4, .group = 64, .per_channel = per_channel};
    return side.reading.is_coded() && side.layout.format == format;
  };
  const StepPlan plan = {static_cast<int>(op.cache.head_size())};
  const PageSource packed = packed_source(op);
  return plan.head_size <= 128 && is_compact(packed.keys, true) &&
         is_compact(packed.values, false) &&
         most_keys_of(op) <= CompactPool::kMostRounds * plan.keys() * step_splits(gpu, op);
}

CompactPool compact_pool_of(const Attention& op) {
  if (!op.packed.keys) return {};
  const PageSource packed = packed_source(op);
  return {packed.keys.pages, packed.values.pages, packed.pages, packed.table, op.exact_pages};
}

}  // namespace

bool suits_step(const Gpu& gpu, const Attention& op) {
  if (!op.step) return false;
  const Features accepted = {Feature::Step, Feature::Sinks,
                             op.packed.keys ? Feature::PackedPages : Feature::Window};
  const bool several = op.step->most_tokens > 1;
  if (!accepts(accepted.with({several ? Feature::StepOfSeveral : Feature::Unmasked}), op) ||
      !has_fusable_heads(op) || !is_tile_head_size(op.cache.head_size()) ||
      !pool_of(op.cache).aligned)
    return false;
  if (op.packed.keys && (several || !suits_compact(gpu, op))) return false;
  // The splits are too few to spread a long cache of a few heads over the device.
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
  const Gpu& gpu = launcher.gpu();
  const int splits = step_splits(gpu, op);
  const Grid grid = {op.q.rows * pool.kv_heads * splits, StepPlan::kWarps * kWarp,
                     step_shared_bytes(gpu), gpu.hopper() ? splits : 1};
  const int64_t merged = gpu.hopper() || splits == 1 ? 0 : op.q.rows * op.q.cols / pool.head_size;
  const StepKind kind = op.packed.keys         ? StepKind::Compact
                        : step.most_tokens > 1 ? StepKind::Several
                                               : StepKind::Plain;
  launcher.launch((gpu.hopper() ? hopper_step_kernel : step_kernel)(pool.head_size, kind), grid,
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
                   .sinks = op.sinks.row<float>(0),
                   .packed = compact_pool_of(op),
                   .states = launcher.take_workspace<float>(merged * splits *
                                                            StepPlan{pool.head_size}.state_pitch()),
                   .tickets = launcher.take_workspace<uint64_t>(merged)});
  launcher.detail("head size {}, {} splits{}", pool.head_size, splits,
                  describe_packed(packed_source(op)));
}

}  // namespace packdot::cuda
