#include "backends/cuda/kernels/elementwise.cuh"
#include "backends/cuda/kernels/residual.h"

namespace packdot::cuda {
namespace {

using Run = Floats<NormAddArgs::kRun>;

/// Reductions of different types need no barrier between them.
template <int>
struct SumNumber : Sum {};

template <int Number>
PACKDOT_DEVICE void normalize(Run& x, const Run& weight, float eps, int cols) {
  float squares = 0.0F;
  for (const float v : x.v) squares = fmaf(v, v, squares);
  if (threadIdx.x * NormAddArgs::kRun >= cols) squares = 0.0F;
  const float mean =
      __fdividef(reduce_block(squares, SumNumber<Number>()), static_cast<float>(cols));
  const float factor = rsqrtf(mean + eps);
#pragma unroll
  for (int i = 0; i < NormAddArgs::kRun; ++i) x.v[i] *= factor * weight.v[i];
}

/// In a decode step its time is that of one round of loads, since the weights are in L2 by then.
/// With `Plain`, all rows are aligned F32 in whole runs, and no branch keeps the loads apart.
template <bool Pair, bool Plain>
__global__ void __launch_bounds__(NormAddArgs::kMostThreads)
    norm_add(const __grid_constant__ NormAddArgs args) {
  const int col = threadIdx.x * NormAddArgs::kRun;
  const auto load = [&](const Rows& from, int64_t row) {
    if (!Plain) return load_floats<NormAddArgs::kRun>(from, row, col, args.cols - col);
    const int own = min(col, args.cols - NormAddArgs::kRun);
    return load_aligned<NormAddArgs::kRun>(from.row(row) + sizeof(float) * own, DType::F32);
  };
  start_next_kernel();
  for (const Rows* weights : {&args.norm.values, &args.x_norm.values, &args.z_norm.values}) {
    if (*weights && col < args.cols) prefetch_to_l2(weights->data + col * size_of(weights->type));
  }
  wait_for_previous_kernel();
  const Run weight = load(args.norm.values, 0);
  const Run x_weight = Pair ? load(args.x_norm.values, 0) : Run{};
  const Run z_weight = Pair ? load(args.z_norm.values, 0) : Run{};
  Run t = load(args.x, blockIdx.x);
  Run z = Pair ? load(args.z, blockIdx.x) : Run{};
  const Run residual = load(args.residual, blockIdx.x);
  if constexpr (Pair) {
    normalize<0>(t, x_weight, args.x_norm.eps, args.cols);
    normalize<1>(z, z_weight, args.z_norm.eps, args.cols);
#pragma unroll
    for (int i = 0; i < NormAddArgs::kRun; ++i) t.v[i] += z.v[i];
  }
  normalize<2>(t, weight, args.norm.eps, args.cols);
#pragma unroll
  for (int i = 0; i < NormAddArgs::kRun; ++i) t.v[i] = args.scale * (residual.v[i] + t.v[i]);
  store_floats(args.y, blockIdx.x, col, args.cols - col, t);
}

__global__ void mix_streams(const __grid_constant__ StreamsArgs args) {
  const RowMapArgs& map = args.map;
  map_quads(map, [&](int64_t row, int64_t col, int64_t count) {
    Quad y = {};
#pragma unroll 4
    for (int s = 0; s < args.streams; ++s) {
      const Quad x = load_floats(map.x, row, s * map.cols + col, count);
      const Quad gates = load_floats(map.z, row, s * map.cols + col, count);
#pragma unroll
      for (int i = 0; i < 4; ++i) y.v[i] = fmaf(sigmoid(gates.v[i]), x.v[i], y.v[i]);
    }
    for (float& v : y.v) v /= static_cast<float>(args.streams);
    return y;
  });
}

/// A thread takes four elements of one stream.
__global__ void add_to_streams(const __grid_constant__ StreamsArgs args) {
  const RowMapArgs& map = args.map;
  const int64_t quads = (map.cols + 3) / 4;
  const int64_t index = int64_t{blockIdx.x} * kElementwiseThreads + threadIdx.x;
  const int64_t row = index / quads / args.streams, stream = index / quads % args.streams;
  const int64_t col = index % quads * 4, at = stream * map.cols + col, count = map.cols - col;
  start_next_kernel();
  wait_for_previous_kernel();
  if (row >= map.rows) return;
  const Quad x = load_floats(map.x, row, col, count);
  Quad y = args.residual ? load_floats(args.residual, row, at, count) : Quad{};
  const float gate = map.a * (map.z ? sigmoid(load_element(map.z, row, stream)) : 1.0F);
#pragma unroll
  for (int i = 0; i < 4; ++i) y.v[i] = fmaf(gate, x.v[i], y.v[i]);
  store_floats(map.y, row, at, count, y);
}

__global__ void match_streams(const __grid_constant__ StreamsArgs args) {
  const RowMapArgs& map = args.map;
  const int64_t row = blockIdx.x / args.streams, stream = blockIdx.x % args.streams;
  start_next_kernel();
  wait_for_previous_kernel();
  float sum = 0.0F;
  for (int64_t col = 4 * threadIdx.x; col < map.cols; col += 4 * kElementwiseThreads) {
    const Quad x = load_floats(map.x, row, stream * map.cols + col, map.cols - col);
    const Quad z = load_floats(map.z, row, stream * map.cols + col, map.cols - col);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = fmaf(x.v[i], z.v[i], sum);
  }
  const float a = reduce_block(sum, Sum()) * rsqrtf(static_cast<float>(map.cols));
  const float root = sqrtf(at_least(fabsf(a), MatchStreams::kLeast));
  if (threadIdx.x == 0) store_element(map.y, row, stream, a == 0.0F ? 0.0F : copysignf(root, a));
}

}  // namespace

Kernel<NormAddArgs> norm_add_kernel(bool pair, bool plain) {
  return make_kernel<NormAddArgs>(pair ? (plain ? norm_add<true, true> : norm_add<true, false>)
                                       : (plain ? norm_add<false, true> : norm_add<false, false>),
                                  "norm_add");
}
Kernel<StreamsArgs> mix_streams_kernel() {
  return make_kernel<StreamsArgs>(mix_streams, "mix_streams");
}
Kernel<StreamsArgs> add_to_streams_kernel() {
  return make_kernel<StreamsArgs>(add_to_streams, "add_to_streams");
}
Kernel<StreamsArgs> match_streams_kernel() {
  return make_kernel<StreamsArgs>(match_streams, "match_streams");
}

}  // namespace packdot::cuda
