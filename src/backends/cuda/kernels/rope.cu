#include "backends/cuda/kernels/rope.cuh"

namespace packdot::cuda {
namespace {

__global__ void __launch_bounds__(kRopeWarps* kWarp) rope(const __grid_constant__ RopeArgs args) {
  /// Pairs that a lane keeps in registers, which is all of them up to a head size of 128.
  constexpr int kKept = 2;
  const int lane = threadIdx.x % kWarp;
  const int heads = args.q.heads + args.k.heads;
  const int64_t warp = int64_t{blockIdx.x} * kRopeWarps + threadIdx.x / kWarp;
  const int64_t token = warp / heads;
  const int head = static_cast<int>(warp % heads);
  const RotatedHeads& own = head < args.q.heads ? args.q : args.k;
  const int64_t start = int64_t{head < args.q.heads ? head : head - args.q.heads} * 2 * args.pairs;
  start_next_kernel();
  prefetch_rope_constants(args, own);
  wait_for_previous_kernel();
  if (token >= args.tokens) return;

  const std::byte* values = own.values.row(token) + start * size_of(own.values.type);
  const auto read = [&](int j) {
    if (j >= args.pairs) return RopePair{};
    return RopePair::load(args, j, values, own.values.type, own.norm_weight.data,
                          own.norm_weight.type);
  };
  const auto position = static_cast<float>(args.positions[token]);
  RopePair kept[kKept];
#pragma unroll
  for (int i = 0; i < kKept; ++i) kept[i] = read(lane + i * kWarp);
  const auto for_each_pair = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (lane + i * kWarp < args.pairs) visit(lane + i * kWarp, kept[i]);
    }
    for (int j = lane + kKept * kWarp; j < args.pairs; j += kWarp) visit(j, read(j));
  };

  float squares = 0.0F;
  for_each_pair([&](int, const RopePair& pair) { squares += pair.squares(); });
  const float factor = head_factor(args, own, squares);
  for_each_pair([&](int j, const RopePair& pair) {
    const float2 turned = pair.turned(position, factor);
    const int2 cols = RopePair::cols(args, j);
    store_element(own.values, token, start + cols.x, turned.x);
    store_element(own.values, token, start + cols.y, turned.y);
  });
}

}  // namespace

Kernel<RopeArgs> rope_kernel() { return make_kernel<RopeArgs>(rope, "rope"); }

}  // namespace packdot::cuda
