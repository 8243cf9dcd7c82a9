// The experts' products for a batch that gives each expert a few tokens, on any GPU. It is bound by
// reading the weights. A block takes some tiles of one expert, a tile to a warp. The pairs are so
// few that it finds its own among them, which spares a sort.
#pragma once

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/route.cuh"
#include "backends/cuda/kernels/tile_stream.cuh"

namespace packdot::cuda {

template <SchemeId Id>
class ExpertMatvecBlock {
  using Stream = TileStream<Id>;
  using Args = ExpertMatvecArgs;

  /// In any order: a token's sums do not depend on its column.
  struct Header {
    int count;
    uint16_t pairs[Args::kMostPairs];
  };
  static_assert(sizeof(Header) <= Args::kHeaderBytes);

 public:
  PACKDOT_DEVICE ExpertMatvecBlock(const Args& args, std::byte* shared)
      : args_(args),
        product_(args.product),
        shared_(shared),
        header_(*reinterpret_cast<Header*>(shared)) {
    const unsigned blocks = (product_.weights.tile_count() + Args::kWarps - 1) / Args::kWarps;
    expert_ = blockIdx.x / blocks;
    tile_ = blockIdx.x % blocks * Args::kWarps + warp_;
  }

  PACKDOT_DEVICE void run() const {
    if (threadIdx.x == 0) header_.count = 0;
    __syncthreads();
    if (!product_.last) wait_for_previous_kernel();
    start_next_kernel();
    find_pairs();
    __syncthreads();
    // One block that waits is enough for the kernel's end to imply that of those before it.
    if (header_.count == 0 && blockIdx.x == 0) wait_for_previous_kernel();
#pragma unroll 1
    for (int first = 0; first < header_.count; first += args_.most_tokens) {
      if (first > 0) __syncthreads();
      multiply(header_.pairs + first, min(header_.count - first, args_.most_tokens));
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  PACKDOT_DEVICE std::byte* token(int index) const {
    return shared_ + Args::kHeaderBytes + index * product_.token_pitch;
  }
  PACKDOT_DEVICE int x_row(unsigned pair) const {
    return product_.last ? pair : pair / product_.choices.per_token;
  }

  PACKDOT_DEVICE void find_pairs() const {
    const unsigned per_token = product_.choices.per_token;
#pragma unroll 2
    for (unsigned pair = threadIdx.x; pair < args_.pairs; pair += blockDim.x) {
      if (__ldcg(expert_at(product_.choices, pair / per_token, pair % per_token)) == expert_) {
        header_.pairs[atomicAdd(&header_.count, 1)] = pair;
      }
    }
  }

  PACKDOT_DEVICE void request_tokens(const uint16_t* pairs, int count) const {
#pragma unroll 1
    for (int m = 0; m < count; ++m) {
      Stream::request_token(token(m), product_.x.row(x_row(pairs[m])), product_.weights.cols,
                            threadIdx.x, blockDim.x);
    }
    commit_copies();
  }

  PACKDOT_DEVICE void multiply(const uint16_t* pairs, int count) const {
    const TiledMatrix weights = product_.weights.expert(expert_);
    const int lower = tile_ * 8 + lane() / 4;
    if (!product_.last) request_tokens(pairs, count);
    const Stream stream(product_.weights,
                        tile_ < weights.tile_count() ? weights.tile(tile_) : nullptr,
                        token(args_.most_tokens) + warp_ * Stream::kRingBytes);
    if (product_.last) {
      wait_for_previous_kernel();
      request_tokens(pairs, count);
      wait_for_copies<0>();
    }
    wait_for_copies<StreamPlan::kStages>();
    __syncthreads();

    const Epilogue e = product_.epilogue.grouped();
    const RowPair rows(e, weights, lower);
    // Columns with no token of their own repeat the last one, and their sums are dropped.
    const int own = min(lane() % 8, count - 1);
    const float scale = product_.scales ? product_.scales[x_row(pairs[own])] : 1.0F;
    float sums[4];
    stream.multiply(sums, token(own));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int m = lane() % 4 * 2 + i;
      const float token_scale = __shfl_sync(kAllLanes, scale, m);
      if (m < count && lower < weights.half_rows())
        rows.store(e, pairs[m], {sums[i], sums[2 + i]}, token_scale, {});
    }
  }

  const Args& args_;
  const ExpertProduct& product_;
  std::byte* shared_;
  Header& header_;
  int warp_ = warp_index();
  int expert_;
  int tile_;
};

template <SchemeId Id>
__global__ void __launch_bounds__(ExpertMatvecArgs::kWarps* kWarp, 4)
    expert_matvec(const __grid_constant__ ExpertMatvecArgs args) {
  extern __shared__ __align__(16) std::byte shared[];
  ExpertMatvecBlock<Id>(args, shared).run();
}

}  // namespace packdot::cuda
