// The experts' products for a few tokens, on any GPU. Each pair is multiplied by itself, so nothing
// is sorted, and the router's choice and the weighted sum need no kernels of their own.
//
// The time is latency: which weights to read is known only once the router has run. So every warp
// asks for its own parts at once, and meets the others only to add its sums.
//
//   router    | logits |
//   gate, up    ..wait..| choose | parts arrive, multiply | SwiGLU |
//                                     `- asks L2 for down's weights
//   down                 | choose | parts arrive | ......wait...... | multiply | sum |
#pragma once

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/kernels/route.cuh"
#include "backends/cuda/kernels/tile_reader.cuh"

namespace packdot::cuda {

template <SchemeId Id>
class ExpertMatvecBlock {
  using Plan = ExpertMatvecPlan;
  static constexpr int kCols = Plan(scheme_of(Id)).tile.cols;
  static constexpr int kGroupsAt = Plan(scheme_of(Id)).tile.code_bytes;
  static constexpr int kSupersAt = Plan(scheme_of(Id)).tile.supers_at();
  static constexpr int kTokenAt = Plan(scheme_of(Id)).tile.bytes();
  static constexpr int kStageBytes = Plan(scheme_of(Id)).stage_bytes();

  struct Header {
    Choice chosen[kWarp];
    float2 sums[Plan::kMostWarps][8];
  };
  static_assert(sizeof(Header) <= Plan::kHeaderBytes && Plan::kStages == 2);

  struct Part {
    int expert;  ///< -1: there is nothing to multiply
    int choice;
    int col;
  };

 public:
  PACKDOT_DEVICE ExpertMatvecBlock(const ExpertMatvecArgs& args, std::byte* shared)
      : args_(args), shared_(shared), header_(*reinterpret_cast<Header*>(shared)) {
    const int per_token = args.choices.per_token;
    row_ = blockIdx.x / row_blocks();
    token_ = args.sums ? row_ : row_ / per_token;
    tile_ = blockIdx.x % row_blocks() * args.block_tiles + warp_ / args.tile_warps;
    tile_parts_ = (args.weights.cols + kCols - 1) / kCols;
    parts_ = tile_ < args.weights.tile_count() ? tile_parts_ * (args.sums ? per_token : 1) : 0;
  }

  PACKDOT_DEVICE void run() {
    // The first product lets the last start only once the choices are there.
    if (!args_.sums) wait_for_previous_kernel();
    start_next_kernel();
    if (warp_ == 0) choose();
    __syncthreads();

    const int first = warp_ % args_.tile_warps, step = args_.tile_warps;
    Part now = part(first), next = part(first + step);
    if (args_.sums) {
      request_weights(now, 0), request_weights(next, 1);
      wait_for_previous_kernel();
      request_token(now, 0), request_token(next, 1);
    } else {
      request(now, 0), request(next, 1);
    }
    float2 total = {};
#pragma unroll 1
    for (int index = first, stage = 0; index < parts_; index += step, stage ^= 1) {
      if (now.expert >= 0) total += multiply(now, stage);
      if (index == 0 && args_.ahead && lane() == 0) fetch_ahead(now.expert);
      __syncwarp();
      now = next, next = part(index + 2 * step);
      request(next, stage);
    }
    if (lane() % 4 == 0) header_.sums[warp_][lane() / 4] = total;
    __syncthreads();
    if (first == 0) write();
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  PACKDOT_DEVICE int row_blocks() const {
    return (args_.weights.tile_count() + args_.block_tiles - 1) / args_.block_tiles;
  }
  PACKDOT_DEVICE std::byte* staged(int stage) const {
    return shared_ + Plan::kHeaderBytes + (warp_ * args_.stages + stage) * kStageBytes;
  }
  PACKDOT_DEVICE int x_row(const Part& part) const {
    return args_.sums ? token_ * args_.choices.per_token + part.choice : token_;
  }

  /// The rings serve as scratch.
  PACKDOT_DEVICE void choose() const {
    header_.chosen[lane()] =
        args_.router.logits.data
            ? Chooser(args_.router, staged(0)).choose(token_, args_.choices.per_token)
            : load_choice(args_.choices, token_);
  }

  PACKDOT_DEVICE Part part(int index) const {
    if (index >= parts_) return {-1};
    const int choice = args_.sums ? index / tile_parts_ : row_ % args_.choices.per_token;
    return {header_.chosen[choice].expert, choice, index % tile_parts_ * kCols};
  }

  PACKDOT_DEVICE void request_weights(const Part& part, int stage) const {
    if (part.expert < 0) return;
    const TiledMatrix& w = args_.weights;
    request_tile<Id, kCols, kWarp>(staged(stage), w, w.expert(part.expert).tile(tile_), part.col,
                                   lane());
  }

  /// Ends a group of copies, also if it is empty.
  PACKDOT_DEVICE void request_token(const Part& part, int stage) const {
    if (part.expert >= 0) {
      copy_run<2 * kCols, kWarp>(staged(stage) + kTokenAt, args_.x.row(x_row(part)) + 2 * part.col,
                                 lane(), 2 * (args_.weights.cols - part.col));
    }
    commit_copies();
  }

  PACKDOT_DEVICE void request(const Part& part, int stage) const {
    request_weights(part, stage);
    request_token(part, stage);
  }

  /// Each tile of an expert asks for an equal piece.
  PACKDOT_DEVICE void fetch_ahead(int expert) const {
    const int64_t piece = (args_.ahead_bytes / args_.weights.tile_count() + 255) & ~int64_t{255};
    const int64_t bytes = min(args_.ahead_bytes - tile_ * piece, piece);
    if (expert < 0 || bytes <= 0) return;
    prefetch_run_to_l2(args_.ahead + expert * args_.ahead_bytes + tile_ * piece,
                       static_cast<int>(bytes));
  }

  /// The token fills all eight columns of the MMA.
  PACKDOT_DEVICE float2 multiply(const Part& part, int stage) const {
    constexpr auto mma = Decoder<Id>::kUsesF16 ? mma_f16 : mma_bf16;
    const Choice choice = header_.chosen[part.choice];
    float factor = args_.sums ? choice.share : choice.norm_factor;
    if (args_.scales) factor *= args_.scales[x_row(part)];
    const RowPair rows({}, args_.weights.expert(part.expert), tile_ * 8 + lane() / 4);
    wait_for_copies<1>();
    __syncwarp();

    const std::byte* from = staged(stage);
    TileReader<Id, kCols> tile(from, from + kGroupsAt, from + kSupersAt, args_.weights);
    float chains[2][4] = {};
#pragma unroll
    for (int k = 0; k < kCols; k += 32) {
      uint32_t a[4], b[4];
      load_matrices(b, from + kTokenAt + 2 * k + lane() / 8 * 16);
      tile.read(a, k);
      mma(chains[0], a, b[0], b[1]);
      tile.read(a, k + 16);
      mma(chains[1], a, b[2], b[3]);
    }
    const float2 sums =
        rows.finish({chains[0][0] + chains[1][0], chains[0][2] + chains[1][2]}, 1.0F, false);
    return {sums.x * factor, sums.y * factor};
  }

  /// Adds the warps' sums in a fixed order.
  PACKDOT_DEVICE void write() const {
    float2 total = {};
    for (int warp = lane() % 4; warp < args_.tile_warps; warp += 4)
      total += header_.sums[warp_ + warp][lane() / 4];
    total = {reduce_lanes<4>(total.x, Sum()), reduce_lanes<4>(total.y, Sum())};
    if (lane() % 4 == 0) {
      const TiledMatrix unscaled = {.rows = args_.weights.rows, .weight_divisor = 1.0F};
      write_outputs<1>(args_.epilogue, unscaled, tile_ * 8 + lane() / 4, {row_, row_ + 1, 1},
                       [&](int) { return total; });
    }
    if (args_.sums && args_.router.logits.data && tile_ == 0) {
      store_choice(args_.choices, token_, header_.chosen[lane()]);
    }
  }

  const ExpertMatvecArgs& args_;
  std::byte* shared_;
  Header& header_;
  int warp_ = warp_index();
  int row_;  ///< of y
  int token_;
  int tile_;
  int tile_parts_;
  int parts_;
};

/// The bound keeps a thread to 64 registers, so that both products fit a multiprocessor together.
template <SchemeId Id>
__global__ void __launch_bounds__(1024)
    expert_matvec(const __grid_constant__ ExpertMatvecArgs args) {
  extern __shared__ __align__(16) std::byte shared[];
  ExpertMatvecBlock<Id>(args, shared).run();
}

}  // namespace packdot::cuda
