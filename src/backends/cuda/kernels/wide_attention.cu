#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/wide_attention.h"

namespace packdot::cuda {
namespace {

__global__ void __launch_bounds__(TileArgs::kThreads) tile(const __grid_constant__ TileArgs args) {
  start_next_kernel();
  wait_for_previous_kernel();
  const TiledMatrix& matrix = args.matrix;
  const int64_t index = int64_t{blockIdx.x} * TileArgs::kThreads + threadIdx.x;
  const int vectors = matrix.tile_bytes / 16;
  if (index / vectors >= matrix.tile_count()) return;

  // A warp writes the operand for 16 columns.
  const int lane = threadIdx.x % kWarp;
  const int64_t lower = index / vectors * 8 + lane / 4;
  const auto first_col = static_cast<int>(index % vectors / kWarp * 16 + lane % 4 * 2);
  const auto element = [&](int pair, int i) {
    const int64_t row = lower + pair % 2 * matrix.half_rows();
    const int col = first_col + pair / 2 * 8 + i;
    if (lower >= matrix.half_rows() || row >= matrix.rows || col >= matrix.cols) return 0.0F;
    return args.transposed ? load_element(args.x, col, row) : load_element(args.x, row, col);
  };
  const auto word = [&](int pair) { return narrow(args.type, element(pair, 0), element(pair, 1)); };
  reinterpret_cast<uint4*>(args.tiles)[index] = {word(0), word(1), word(2), word(3)};
}

__global__ void __launch_bounds__(WeighArgs::kMostThreads)
    weigh(const __grid_constant__ WeighArgs args) {
  constexpr int kRun = WeighArgs::kRun;
  start_next_kernel();
  wait_for_previous_kernel();
  const auto for_each_run = [&](auto body) {
    for (int key = kRun * threadIdx.x; key < args.keys; key += kRun * blockDim.x) {
      auto run = load_floats<kRun>(args.scores, blockIdx.x, key, args.keys - key);
#pragma unroll
      for (int j = 0; j < kRun; ++j) run.v[j] = key + j < args.keys ? run.v[j] : -INFINITY;
      body(key, run);
    }
  };

  float largest = -INFINITY;
  for_each_run([&](int, const Floats<kRun>& run) {
    for (const float v : run.v) largest = fmaxf(largest, v);
  });
  largest = reduce_block(largest, Max(), -INFINITY);

  float total = 0.0F;
  for_each_run([&](int key, Floats<kRun> run) {
    for (float& v : run.v) total += v = fast_exp2((v - largest) * (args.scale * kLog2E));
    store_floats(args.weights, blockIdx.x, key, kRun, run);
  });
  total = reduce_block(total, Sum());
  if (threadIdx.x == 0) args.inverse_totals[blockIdx.x] = 1.0F / total;
}

}  // namespace

Kernel<TileArgs> tile_kernel() { return make_kernel<TileArgs>(tile, "tile"); }
Kernel<WeighArgs> weigh_kernel() { return make_kernel<WeighArgs>(weigh, "weigh"); }

}  // namespace packdot::cuda
