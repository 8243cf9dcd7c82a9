// Rotary positions and the append to the cache, apart or as one.
#include "backends/cuda/kernels/rope.h"

#include "backends/cuda/launcher.h"
#include "backends/cuda/operands.h"

namespace packdot::cuda {
namespace {

/// `all` has the operands.
void launch_rope(Launcher& launcher, const QkNormRope& op, RopeKernelArgs all) {
  constexpr int64_t kResidentWarps = 32;
  const RopeArgs& args = all.rope;
  const auto shares_of = [&](int each) {
    return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(ceil_div(args.pairs, each))));
  };
  const int lane_pairs = std::max(shares_of(kWarp), RopeKernelArgs::kLeastLanePairs);
  all.axis_pairs = static_cast<int>(args.pairs / op.positions.rows);
  all.axis_stride = op.positions.stride;
  all.head_lanes = shares_of(lane_pairs);
  const int64_t rows = all.operands() * args.tokens;
  const int64_t wanted = kResidentWarps * launcher.gpu().multiprocessors() / rows;
  const int64_t most = ceil_div(std::max(args.q.heads, args.k.heads), kWarp / all.head_lanes);
  all.warps = static_cast<int>(std::clamp<int64_t>(wanted, 1, most));
  launcher.launch(rope_kernel(args.adjacent, lane_pairs),
                  {ceil_div(rows * all.warps, kRopeWarps), kRopeWarps * kWarp}, all);
}

}  // namespace

void encode(Launcher& launcher, const QkNormRope& op) {
  launch_rope(launcher, op, {.rope = rope_args_of(op)});
}

void encode(Launcher& launcher, const KvAppend& op) {
  const int32_t* slots = op.slots.row<int32_t>(0);
  if (op.rope) {
    return launch_rope(launcher, *op.rope,
                       {.rope = rope_args_of(*op.rope),
                        .v = heads_of(op.v, op.cache.head_size(), {}),
                        .slots = slots,
                        .pool = pool_of(op.cache)});
  }
  const int64_t threads = op.k.rows * op.cache.kv_heads * ceil_div(op.cache.head_size(), 8);
  launcher.launch(append_kernel(), {ceil_div(threads, kAppendThreads), kAppendThreads},
                  {rows_of(op.k), rows_of(op.v), op.k.rows, slots, pool_of(op.cache)});
}

}  // namespace packdot::cuda
