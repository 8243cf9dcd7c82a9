#include "backends/cuda/kernels/rope.cuh"

namespace packdot::cuda {
namespace {

/// A warp works out its token's angles once, for all of its heads.
template <int LanePairs>
__global__ void __launch_bounds__(kRopeWarps* kWarp)
    rope(const __grid_constant__ RopeKernelArgs all) {
  const RopeArgs& args = all.rope;
  const int64_t warp = int64_t{blockIdx.x} * kRopeWarps + threadIdx.x / kWarp;
  const int64_t token = warp / all.warps;
  const auto first = static_cast<int>(warp % all.warps);
  const auto for_each_pair = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < LanePairs; ++i) {
      if (const int j = threadIdx.x % kWarp + i * kWarp; j < args.pairs) visit(i, j);
    }
  };
  start_next_kernel();
  prefetch_rope_constants(args, first < args.q.heads ? args.q : args.k);
  wait_for_previous_kernel();
  if (token >= args.tokens) return;

  const auto position = static_cast<float>(args.positions[token]);
  float2 turns[LanePairs];
  for_each_pair([&](int i, int j) { turns[i] = RopePair::turn(position, args.frequencies[j]); });
  for (int head = first; head < args.q.heads + args.k.heads; head += all.warps) {
    const RotatedHeads& own = head < args.q.heads ? args.q : args.k;
    const int64_t start =
        int64_t{head < args.q.heads ? head : head - args.q.heads} * 2 * args.pairs;
    with_constant_type(own.values.type, [&](DType type) {
      const Rows values = {own.values.row(token) + start * size_of(type), 0, type};
      RopePair pairs[LanePairs];
      float squares = 0.0F;
      for_each_pair([&](int i, int j) {
        pairs[i] =
            RopePair::load(args, j, values.data, type, own.norm_weight.data, own.norm_weight.type);
      });
      for (const RopePair& pair : pairs) squares += pair.squares();
      const float factor = head_factor(args, own, squares);
      for_each_pair([&](int i, int j) {
        const float2 turned = pairs[i].turned(turns[i], factor);
        store_element(values, 0, RopePair::cols(args, j).x, turned.x);
        store_element(values, 0, RopePair::cols(args, j).y, turned.y);
      });
    });
  }
}

}  // namespace

Kernel<RopeKernelArgs> rope_kernel(int pairs) {
  return make_kernel<RopeKernelArgs>(pairs <= 2 * kWarp ? rope<2> : rope<4>, "rope");
}

}  // namespace packdot::cuda
