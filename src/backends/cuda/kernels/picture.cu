#include "backends/cuda/kernels/picture.h"
#include "backends/cuda/kernels/reader.cuh"

namespace packdot::cuda {
namespace {

constexpr int kThreads = ChannelTiling::kThreads;
constexpr int kRun = ChannelTiling::kRun;
constexpr int kBatch = ChannelTiling::kBatch;
using Run = Floats<kRun>;

/// A thread's part of a ChannelTiling.
struct ChannelWalk {
  PACKDOT_DEVICE explicit ChannelWalk(const ChannelTiling& tiling)
      : band(blockIdx.x / tiling.columns),
        col((blockIdx.x % tiling.columns * tiling.lanes + threadIdx.x % tiling.lanes) * kRun),
        count(tiling.channels - col),
        first(band * tiling.band + threadIdx.x / tiling.lanes),
        end(count > 0 ? min((band + 1) * tiling.band, tiling.rows) : 0),
        step(kThreads / tiling.lanes),
        whole(tiling.channels % kRun == 0) {}

  /// Calls `use(row, run)` with this thread's run from row `source(row)` of x.
  template <class Source, class Use>
  PACKDOT_DEVICE void for_each(const Rows& x, Source source, Use use) const {
    with_reader<kRun>(x, whole, [&](auto read) {
      for (int row = first; row < end; row += kBatch * step) {
        Run runs[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          runs[i] = read(source(min(row + i * step, end - 1)), col, count);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (row + i * step < end) use(row + i * step, runs[i]);
        }
      }
    });
  }

  int band, col, count, first, end, step;
  bool whole;
};

/// A thread sums in f32, but around its first pixel, so that a large mean costs no precision.
__global__ void __launch_bounds__(kThreads) moments(const __grid_constant__ GroupNormArgs args) {
  __shared__ Moments of_thread[kRun][kThreads + 1];
  start_next_kernel();
  wait_for_previous_kernel();
  const ChannelTiling& tiling = args.tiling;
  const ChannelWalk walk(tiling);
  Run centre = {}, sums = {}, squares = {};
  if (walk.first < walk.end) centre = load_floats<kRun>(args.x, walk.first, walk.col, walk.count);
  int pixels = 0;
  walk.for_each(
      args.x, [](int pixel) { return pixel; },
      [&](int, const Run& x) {
        ++pixels;
#pragma unroll
        for (int j = 0; j < kRun; ++j) {
          const float offset = x.v[j] - centre.v[j];
          sums.v[j] += offset;
          squares.v[j] = fmaf(offset, offset, squares.v[j]);
        }
      });
#pragma unroll
  for (int j = 0; j < kRun; ++j) {
    const double middle = centre.v[j], sum = sums.v[j] + pixels * middle;
    of_thread[j][threadIdx.x] = {sum, squares.v[j] + middle * (sums.v[j] + sum)};
  }
  __syncthreads();

  const int channel = blockIdx.x % tiling.columns * tiling.lanes * kRun + threadIdx.x;
  if (threadIdx.x >= tiling.lanes * kRun || channel >= tiling.channels) return;
  Moments total = {};
  for (int thread = threadIdx.x / kRun; thread < kThreads; thread += tiling.lanes) {
    const Moments& part = of_thread[threadIdx.x % kRun][thread];
    total.sum += part.sum, total.squares += part.squares;
  }
  args.moments[int64_t{walk.band} * tiling.channels + channel] = total;
}

__global__ void __launch_bounds__(kThreads) factors(const __grid_constant__ GroupNormArgs args) {
  start_next_kernel();
  wait_for_previous_kernel();
  const int size = args.group_channels, first = blockIdx.x * size;
  Moments own = {};
#pragma unroll 4
  for (int i = threadIdx.x; i < args.tiling.bands() * size; i += kThreads) {
    const Moments& part = args.moments[int64_t{i / size} * args.tiling.channels + first + i % size];
    own.sum += part.sum, own.squares += part.squares;
  }
  const auto add = [](double a, double b) { return a + b; };
  const double count = static_cast<double>(args.tiling.rows) * size;
  const double mean = reduce_block(own.sum, add) / count;
  __syncthreads();
  const double variance = reduce_block(own.squares, add) / count - mean * mean;
  const double inverse = rsqrt((variance < 0 ? 0 : variance) + args.eps);
  for (int c = first + threadIdx.x; c < first + size; c += kThreads) {
    const double factor = load_element(args.weight, 0, c) * inverse;
    store_element(args.y, 0, c, static_cast<float>(factor));
    store_element(args.y, 1, c, static_cast<float>(load_element(args.bias, 0, c) - factor * mean));
  }
}

template <int Side>
__global__ void __launch_bounds__(kThreads)
    activate_pixels(const __grid_constant__ ActivateArgs args) {
  constexpr int kTaps = Side * Side;
  start_next_kernel();
  wait_for_previous_kernel();
  const ChannelWalk walk(args.tiling);
  Run factor = Run::all(1.0F), term = {};
  if (args.factors) {
    factor = load_floats<kRun>(args.factors, 0, walk.col, walk.count);
    term = load_floats<kRun>(args.factors, 1, walk.col, walk.count);
  }
  // The row of x under a tap, or -1 beyond the edges.
  const auto source = [&](int index) {
    const int pixel = args.first_pixel + index / kTaps, tap = index % kTaps;
    if (Side == 1 && !args.upsample) return pixel;
    const int row = pixel / args.width + tap / Side - Side / 2;
    const int col = pixel % args.width + tap % Side - Side / 2;
    if (Side > 1 && (row < 0 || row >= args.height || col < 0 || col >= args.width)) return -1;
    return (row >> args.upsample) * (args.width >> args.upsample) + (col >> args.upsample);
  };
  walk.for_each(
      args.x, [&](int index) { return max(source(index), 0); },
      [&](int index, Run u) {
#pragma unroll
        for (int j = 0; j < kRun; ++j) u.v[j] = fmaf(u.v[j], factor.v[j], term.v[j]);
        if (args.silu) {
          for (float& v : u.v) v = silu(v);
        }
        if (Side > 1 && source(index) < 0) u = {};
        store_floats(args.y, index / kTaps, index % kTaps * args.tiling.channels + walk.col,
                     walk.count, u);
      });
}

}  // namespace

Kernel<GroupNormArgs> moments_kernel() { return make_kernel<GroupNormArgs>(moments, "moments"); }
Kernel<GroupNormArgs> factors_kernel() { return make_kernel<GroupNormArgs>(factors, "factors"); }

Kernel<ActivateArgs> activate_kernel(int side) {
  return make_kernel<ActivateArgs>(side == 1 ? activate_pixels<1> : activate_pixels<3>, "activate");
}

}  // namespace packdot::cuda
