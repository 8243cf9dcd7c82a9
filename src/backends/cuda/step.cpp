#include "backends/cuda/step.h"

#include "backends/cuda/kernels/step.h"
#include "backends/cuda/kernels/token_attention.h"
#include "backends/cuda/operands.h"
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

}  // namespace

bool suits_step(const Gpu& gpu, const Attention& op) {
  constexpr Features kAccepted = {Feature::Step, Feature::Window, Feature::Sinks};
  if (!op.step) return false;
  const bool several = op.step->most_tokens > 1;
  if (!accepts(kAccepted.with({several ? Feature::StepOfSeveral : Feature::Unmasked}), op) ||
      !has_fusable_heads(op) || !is_tile_head_size(op.cache.head_size()) ||
      !pool_of(op.cache).aligned)
    return false;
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
  launcher.launch(
      (gpu.hopper() ? hopper_step_kernel : step_kernel)(pool.head_size, step.most_tokens > 1), grid,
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
       .states =
           launcher.take_workspace<float>(merged * splits * StepPlan{pool.head_size}.state_pitch()),
       .tickets = launcher.take_workspace<uint64_t>(merged)});
  launcher.detail("head size {}, {} splits", pool.head_size, splits);
}

}  // namespace packdot::cuda
