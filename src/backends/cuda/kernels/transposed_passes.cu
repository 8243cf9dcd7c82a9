// The passes before and after a transposed product, for operands that it cannot take as they are.
#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/transposed.h"

namespace packdot::cuda {
namespace {

using Octet = Floats<8>;

/// Calls `body(col, values)` for this thread's octets of the aligned token.
template <class Body>
PACKDOT_DEVICE void for_each_octet(const AlignHalvesArgs& args, Body body) {
  const TiledMatrix& w = args.weights;
  const Rows row_scales = {reinterpret_cast<std::byte*>(const_cast<float*>(w.row_scales))};
  for (int i = threadIdx.x; i < 2 * w.tile_count(); i += kTransposedPassThreads) {
    const bool upper = i >= w.tile_count();
    const int row = upper ? w.half_rows() + 8 * (i - w.tile_count()) : 8 * i;
    const int count = (upper ? w.rows : w.half_rows()) - row;
    Octet values = load_floats<8>(args.x, blockIdx.x, row, count);
    if (row_scales) {
      const Octet scales = load_floats<8>(row_scales, 0, row, count);
#pragma unroll
      for (int j = 0; j < 8; ++j) values.v[j] *= scales.v[j];
    }
    body(8 * i, values);
  }
}

__global__ void __launch_bounds__(kTransposedPassThreads)
    align_halves(const __grid_constant__ AlignHalvesArgs args) {
  start_next_kernel();
  wait_for_previous_kernel();
  float inverse = 1.0F;
  if (args.scales) {
    float largest = 0.0F;
    for_each_octet(args, [&](int, const Octet& values) {
      for (const float v : values.v) largest = MaxOrNan()(largest, fabsf(v));
    });
    largest = reduce_block(largest, MaxOrNan());
    const float divisor = f16_range_divisor(largest);
    inverse = 1.0F / divisor;
    if (threadIdx.x == 0) args.scales[blockIdx.x] = isfinite(largest) ? divisor : NAN;
  }
  for_each_octet(args, [&](int col, Octet values) {
    for (float& v : values.v) v *= inverse;
    store_aligned(args.y.row(blockIdx.x) + col * size_of(args.y.type), args.y.type, values);
  });
}

__global__ void __launch_bounds__(kTransposedPassThreads)
    add_splits(const __grid_constant__ AddSplitsArgs args) {
  constexpr int kRun = AddSplitsArgs::kRun;
  start_next_kernel();
  wait_for_previous_kernel();
  const int64_t run = int64_t{blockIdx.x} * kTransposedPassThreads + threadIdx.x;
  const int64_t token = run / args.runs();
  const int col = static_cast<int>(run % args.runs()) * kRun;
  if (token >= args.tokens) return;
  Floats<kRun> total = {};
  for (int64_t split = 0; split < args.splits; ++split) {
    const auto part =
        load_floats<kRun>(args.sums, split * args.tokens + token, col, args.cols - col);
#pragma unroll
    for (int j = 0; j < kRun; ++j) total.v[j] += part.v[j];
  }
  const float scale = args.scales ? args.scales[token] : 1.0F;
  for (float& v : total.v) v *= scale;
  store_floats(args.y, token, col, args.cols - col, total);
}

}  // namespace

Kernel<AlignHalvesArgs> align_halves_kernel() {
  return make_kernel<AlignHalvesArgs>(align_halves, "align_halves");
}

Kernel<AddSplitsArgs> add_splits_kernel() {
  return make_kernel<AddSplitsArgs>(add_splits, "add_splits");
}

}  // namespace packdot::cuda
