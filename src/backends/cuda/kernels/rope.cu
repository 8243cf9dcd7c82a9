#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/rope.h"

namespace packdot::cuda {
namespace {

/// As accurate as the f32 angle at any position. Unlike sincosf it needs no stack, and costs the
/// same for large angles.
PACKDOT_DEVICE void sine_and_cosine(float angle, float& sine, float& cosine) {
  const double half_turns = angle * 0.31830988618379067;
  sincospif(static_cast<float>(half_turns - 2.0 * rint(0.5 * half_turns)), &sine, &cosine);
}

struct Pair {
  float first;
  float second;
  float first_weight;
  float second_weight;
  float frequency;
};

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
  if (own.norm_weight && 16 * lane < 2 * args.pairs) {
    prefetch_to_l2(own.norm_weight.data + 16 * lane * size_of(own.norm_weight.type));
  }
  if (16 * lane < args.pairs) prefetch_to_l2(args.frequencies + 16 * lane);
  wait_for_previous_kernel();
  if (token >= args.tokens) return;

  const int stride = args.adjacent ? 2 : 1;
  const int apart = args.adjacent ? 1 : args.pairs;
  const auto read = [&](int j) {
    if (j >= args.pairs) return Pair{};
    const auto weight = [&](int i) {
      return own.norm_weight ? load_element(own.norm_weight, 0, i) : 1.0F;
    };
    return Pair{load_element(own.values, token, start + j * stride),
                load_element(own.values, token, start + j * stride + apart), weight(j * stride),
                weight(j * stride + apart), args.frequencies[j]};
  };
  const auto position = static_cast<float>(args.positions[token]);
  Pair kept[kKept];
#pragma unroll
  for (int i = 0; i < kKept; ++i) kept[i] = read(lane + i * kWarp);
  const auto for_each_pair = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      if (lane + i * kWarp < args.pairs) visit(lane + i * kWarp, kept[i]);
    }
    for (int j = lane + kKept * kWarp; j < args.pairs; j += kWarp) visit(j, read(j));
  };

  float factor = args.magnitude;
  if (own.norm_weight) {
    float squares = 0.0F;
    for_each_pair([&](int, const Pair& p) { squares += p.first * p.first + p.second * p.second; });
    factor *= rsqrtf(reduce_lanes(squares, Sum()) / static_cast<float>(2 * args.pairs) + own.eps);
  }
  for_each_pair([&](int j, const Pair& p) {
    float sine, cosine;
    sine_and_cosine(position * p.frequency, sine, cosine);
    const float a = p.first * factor * p.first_weight;
    const float b = p.second * factor * p.second_weight;
    store_element(own.values, token, start + j * stride, a * cosine - b * sine);
    store_element(own.values, token, start + j * stride + apart, a * sine + b * cosine);
  });
}

}  // namespace

Kernel<RopeArgs> rope_kernel() { return make_kernel<RopeArgs>(rope, "rope"); }

}  // namespace packdot::cuda
