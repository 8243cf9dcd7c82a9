#include "backends/cuda/kernels/rope.h"

#include "backends/cuda/launcher.h"
#include "backends/cuda/operands.h"

namespace packdot::cuda {

void encode(Launcher& launcher, const QkNormRope& op) {
  constexpr int64_t kResidentWarps = 32;
  const RopeArgs args = rope_args_of(op);
  const auto shares_of = [&](int each) {
    return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(ceil_div(args.pairs, each))));
  };
  const int lane_pairs = std::max(shares_of(kWarp), RopeKernelArgs::kLeastLanePairs);
  const int head_lanes = shares_of(lane_pairs);
  const int64_t wanted = kResidentWarps * launcher.gpu().multiprocessors() / (2 * args.tokens);
  const int64_t most = ceil_div(std::max(args.q.heads, args.k.heads), kWarp / head_lanes);
  const int64_t warps = std::clamp<int64_t>(wanted, 1, most);
  launcher.launch(rope_kernel(args.adjacent, lane_pairs),
                  {ceil_div(2 * args.tokens * warps, kRopeWarps), kRopeWarps * kWarp},
                  {.rope = args,
                   .axis_pairs = static_cast<int>(args.pairs / op.positions.rows),
                   .axis_stride = op.positions.stride,
                   .head_lanes = head_lanes,
                   .warps = static_cast<int>(warps)});
}

}  // namespace packdot::cuda
