// The experts' products for a token or a few, on any GPU. Each pair is multiplied by itself, so the
// router's choice and the weighted sum need no kernels of their own. A block takes one tile, and
// its warps divide K (split-K) or, in the last product, the token's experts too.
//
// The time is latency: which weights to read is known only once the router has run.
//
//   router    | logits |
//   gate, up  ..wait.. | choose | parts arrive, multiply | SwiGLU |
//   down                          | parts arrive | .....wait..... | multiply | sum |
#pragma once

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/route.cuh"
#include "backends/cuda/kernels/tile_stream.cuh"

namespace packdot::cuda {

template <SchemeId Id>
class PairMatvecBlock {
  using Stream = TileStream<Id>;

  struct Header {
    Choice chosen[kWarp];
    float2 sums[PairMatvecArgs::kMostWarps][8];
  };
  static_assert(sizeof(Header) <= PairMatvecArgs::kHeaderBytes);

 public:
  PACKDOT_DEVICE PairMatvecBlock(const PairMatvecArgs& args, std::byte* shared)
      : args_(args),
        product_(args.product),
        shared_(shared),
        header_(*reinterpret_cast<Header*>(shared)) {
    const unsigned per_token = product_.choices.per_token, tiles = product_.weights.tile_count();
    row_ = blockIdx.x / tiles, tile_ = blockIdx.x % tiles;
    token_ = product_.last ? row_ : row_ / per_token;
    term_ = warp_ / unsigned(args.splits);
    choice_ = product_.last ? term_ : row_ % per_token;
  }

  PACKDOT_DEVICE void run() const {
    if (!product_.last) {
      wait_for_previous_kernel();
      request_token();
    }
    if (warp_ == 0)
      header_.chosen[lane()] =
          args_.router.logits.data ? choose() : load_choice(product_.choices, token_);
    wait_for_copies<0>();
    __syncthreads();
    start_next_kernel();

    Choice choice = header_.chosen[choice_];
    if (choice.expert >= product_.choices.among) choice.expert = -1;  // a shared one, kept apart
    const TiledMatrix weights = product_.weights.expert(max(choice.expert, 0));
    const int split = warp_ - term_ * args_.splits;
    const Stream stream(product_.weights, choice.expert < 0 ? nullptr : weights.tile(tile_), ring(),
                        split, args_.splits);
    const Rows& bias = product_.epilogue.bias;
    const RowPair rows({.bias = {split == 0 ? bias.data : nullptr, bias.pitch}}, weights,
                       tile_ * 8 + lane() / 4);
    if (product_.last) {
      wait_for_previous_kernel();
      request_token();
      wait_for_copies<0>();
      __syncthreads();
    }
    const float share = product_.last ? choice.share : 1.0F;
    float factor = product_.last ? 1.0F : choice.norm_factor;
    if (product_.scales) factor *= product_.scales[x_row()];
    float sums[4];
    stream.multiply(sums, token());
    const float2 own = rows.finish({sums[0], sums[2]}, factor, false);
    if (lane() % 4 == 0) {
      header_.sums[warp_][lane() / 4] =
          choice.expert < 0 ? float2{} : float2{own.x * share, own.y * share};
    }
    __syncthreads();
    if (warp_ == 0) write();
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  PACKDOT_DEVICE std::byte* ring() const {
    return shared_ + args_.rings_at + warp_ * args_.ring_bytes;
  }
  PACKDOT_DEVICE std::byte* token() const {
    return shared_ + PairMatvecArgs::kHeaderBytes + term_ * product_.token_pitch;
  }
  PACKDOT_DEVICE int x_row() const {
    return product_.last ? token_ * product_.choices.per_token + choice_ : token_;
  }

  PACKDOT_DEVICE void request_token() const {
    const int team = args_.splits * kWarp;
    Stream::request_token(token(), product_.x.row(x_row()), product_.weights.cols,
                          threadIdx.x - term_ * team, team);
    commit_copies();
  }

  /// The rings serve as scratch. A block needs only its own expert, but the first of each token
  /// also stores all the choices, before it lets the last product start.
  PACKDOT_DEVICE Choice choose() const {
    const bool stores = tile_ == 0 && choice_ == 0;
    const int count = stores ? product_.choices.per_token : choice_ + 1;
    const Choice own = Chooser(args_.router, ring()).choose(token_, count, stores);
    if (stores) {
      store_choice(product_.choices, token_, own);
      __threadfence();
    }
    return own;
  }

  /// Adds the warps' sums in a fixed order.
  PACKDOT_DEVICE void write() const {
    float2 total = {};
#pragma unroll 2
    for (int warp = lane() % 4; warp < blockDim.x / kWarp; warp += 4)
      total += header_.sums[warp][lane() / 4];
    total = {reduce_lanes<4>(total.x, Sum()), reduce_lanes<4>(total.y, Sum())};
    if (lane() % 4 == 0) {
      const Epilogue& e = product_.epilogue;
      const TiledMatrix unscaled = {.rows = product_.weights.rows, .weight_divisor = 1.0F};
      write_outputs<1>({.residual = e.residual,
                        .y = e.y,
                        .swiglu = e.swiglu,
                        .activation = e.activation,
                        .adds = e.adds},
                       unscaled, tile_ * 8 + lane() / 4, {row_, row_ + 1, 1},
                       [&](int) { return total; });
    }
  }

  const PairMatvecArgs& args_;
  const ExpertProduct& product_;
  std::byte* shared_;
  Header& header_;
  int warp_ = warp_index();
  int row_;  ///< of y
  int tile_;
  int token_;
  int term_;  ///< this warp's place in the sum of the last product
  int choice_;
};

template <SchemeId Id>
__global__ void __launch_bounds__(PairMatvecArgs::kMostWarps* kWarp)
    pair_matvec(const __grid_constant__ PairMatvecArgs args) {
  extern __shared__ __align__(16) std::byte shared[];
  PairMatvecBlock<Id>(args, shared).run();
}

}  // namespace packdot::cuda
