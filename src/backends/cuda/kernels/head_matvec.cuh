// HeadLinear, on any GPU. Its matrices are small, so a long batch reads them again from L2.
#pragma once

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/tile_stream.cuh"

namespace packdot::cuda {

template <SchemeId Id>
__global__ void __launch_bounds__(HeadMatvecArgs::kWarps* kWarp, 4)
    head_matvec(const __grid_constant__ HeadMatvecArgs args) {
  using Args = HeadMatvecArgs;
  using Stream = TileStream<Id>;
  extern __shared__ __align__(16) std::byte shared[];
  const int lane = threadIdx.x % kWarp, warp = warp_index();
  const int tile = blockIdx.x % args.head_blocks() * Args::kWarps + warp;
  const int head = blockIdx.x / args.head_blocks() % args.heads;
  const int first = blockIdx.x / args.head_blocks() / args.heads * Args::kTokens;
  const int count = min(args.tokens - first, Args::kTokens);
  const auto row_of = [&](int m) { return (first + m) * args.heads + head; };
  const auto token = [&](int m) { return shared + m * args.token_pitch; };

  start_next_kernel();
  const TiledMatrix weights = args.weights.expert(head);
  const Stream stream(args.weights, tile < weights.tile_count() ? weights.tile(tile) : nullptr,
                      token(Args::kTokens) + warp * Stream::kRingBytes);
  wait_for_previous_kernel();
  static_assert(Args::kTokens == Args::kWarps, "a warp copies a token");
  if (warp < count)
    Stream::request_token(token(warp), args.x.row(row_of(warp)), weights.cols, lane, kWarp);
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();

  // Columns with no token of their own repeat the last one, and their sums are dropped.
  float sums[4];
  stream.multiply(sums, token(min(lane % 8, count - 1)));
  const int lower = tile * 8 + lane / 4;
  const RowPair rows({}, weights, lower);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int m = lane % 4 * 2 + i;
    if (m >= count || lower >= weights.half_rows()) continue;
    rows.store({.y = args.y}, row_of(m), {sums[i], sums[2 + i]},
               args.scales ? args.scales[row_of(m)] : 1.0F, {});
  }
}

}  // namespace packdot::cuda
