// The portable matmul, for every scheme and batch size, plain or grouped. Packed tiles and 16-bit
// activations stream through a ring in shared memory; each warp decodes its tiles into registers
// and feeds the tensor cores.
#pragma once

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/tile_reader.cuh"

namespace packdot::cuda {

template <SchemeId Id, int ShapeIndex>
class MatmulBlock {
  using Decode = Decoder<Id>;
  static constexpr Pipeline pipeline() { return {scheme_of(Id), kBlockShapes[ShapeIndex]}; }

  static constexpr int kTokens = pipeline().shape.tokens;
  static constexpr int kTiles = pipeline().shape.tiles();
  static constexpr int kWarpTiles = pipeline().shape.warp_tiles;
  static constexpr int kRowWarps = pipeline().shape.row_warps;
  static constexpr int kKWarps = pipeline().shape.k_warps;
  static constexpr int kWarpCols = pipeline().warp_slabs * kSlab;
  static constexpr int kCols = pipeline().tile.cols;
  static constexpr int kStages = pipeline().stages;
  static constexpr int kGroupsAt = pipeline().tile.code_bytes;
  static constexpr int kSupersAt = pipeline().tile.supers_at();
  static constexpr int kTileBytes = pipeline().tile.bytes();
  static constexpr int kTokenPitch = pipeline().token_pitch();
  static constexpr int kSumsPitch = pipeline().sums_pitch();
  static_assert(kWarpCols <= kSuperGroup, "a warp reads one super-group a stage");

 public:
  static constexpr int kThreads = pipeline().shape.threads();
  static constexpr int kResident = pipeline().shape.resident;

  PACKDOT_DEVICE MatmulBlock(const MatmulArgs& args, std::byte* shared)
      : args_(args), shared_(shared) {
    // Blocks that run together share their weights through L2.
    const int token_blocks =
        args.runs.list ? args.runs.most : (args.tokens + kTokens - 1) / kTokens;
    first_token_ = blockIdx.x % token_blocks * kTokens;
    first_tile_ = blockIdx.x / token_blocks * kTiles;
    tokens_ = min(args.tokens - first_token_, kTokens);
    if (args.runs.list) {
      wait_for_previous_kernel();
      const ExpertRun run = args.runs.list[blockIdx.x % token_blocks];
      first_token_ = run.first_token, tokens_ = run.tokens, expert_ = run.expert;
    }
    constexpr Pipeline kPipeline = pipeline();
    stage_bytes_ = kPipeline.stage_bytes(tokens_);
  }

  PACKDOT_DEVICE void run() {
    const int cols = args_.weights.cols;
    start_next_kernel();
    if (tokens_ == 0) return;
      // Weights depend on no earlier kernel, so the ring fills with them while that one still runs.
#pragma unroll 1
    for (int i = 0; i < kStages && i * kCols < cols; ++i) request_weights(stage(i), i * kCols);
    wait_for_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) {
      if (i * kCols < cols) request_tokens(stage(i), i * kCols);
      commit_copies();
    }

    wait_for_copies<kStages - 1>();
    __syncthreads();
#pragma unroll 1
    for (int col = 0, i = 0; col < cols; col += kCols, i = i + 1 == kStages ? 0 : i + 1) {
      if (col + warp_col() < cols) multiply(stage(i));
      // One barrier says both that the next stage has arrived and that this one is free.
      wait_for_copies<kStages - 2>();
      __syncthreads();
      if (const int ahead = col + kStages * kCols; ahead < cols) {
        request_weights(stage(i), ahead);
        request_tokens(stage(i), ahead);
      }
      commit_copies();
    }

    auto* sums = reinterpret_cast<float*>(shared_);
    store_sums(sums);
    __syncthreads();
    write(sums);
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  static PACKDOT_DEVICE int warp_tile() { return threadIdx.x / kWarp % kRowWarps * kWarpTiles; }
  static PACKDOT_DEVICE int k_warp() { return kKWarps == 1 ? 0 : threadIdx.x / kWarp / kRowWarps; }
  static PACKDOT_DEVICE int warp_col() { return k_warp() * kWarpCols; }
  PACKDOT_DEVICE std::byte* stage(int index) const { return shared_ + index * stage_bytes_; }

  PACKDOT_DEVICE void request_weights(std::byte* stage, int col) const {
    constexpr int kTeam = kThreads / kTiles;
    const TiledMatrix& w = args_.weights;
    const int tile = kTiles == 1 ? 0 : threadIdx.x / kTeam;
    // Tiles past the end repeat the last one, and their sums are dropped.
    const std::byte* from =
        w.tile(expert_ * w.tile_count() + min(first_tile_ + tile, w.tile_count() - 1));
    request_tile<Id, kCols, kTeam>(stage + tile * kTileBytes, w, from, col, threadIdx.x % kTeam);
  }

  PACKDOT_DEVICE void request_tokens(std::byte* stage, int col) const {
    constexpr int kTeam = std::min(kCols / 8, kThreads);
    constexpr int kStep = kThreads / kTeam;
    const int own = threadIdx.x / kTeam;
    const std::byte* from = args_.x.row(first_token_ + own) + 2 * col;
    std::byte* to = stage + kTiles * kTileBytes + own * kTokenPitch;
#pragma unroll
    for (int token = 0; token < kTokens; token += kStep, from += kStep * args_.x.pitch) {
      // Zeros for a missing token cost less than a branch, where it has a row to put them in.
      const bool present = token + own < tokens_;
      if (kTokens == 8 && !present) break;
      copy_run<2 * kCols, kTeam>(to + token * kTokenPitch, from, threadIdx.x % kTeam,
                                 present ? 2 * (args_.weights.cols - col) : 0);
    }
  }

  PACKDOT_DEVICE void multiply(const std::byte* stage) {
    const std::byte* tiles = stage + warp_tile() * kTileBytes;
    // Tokens with no row of their own repeat the last one, and their sums are dropped.
    const int token = kTokens == 8 ? min(lane() % 8, tokens_ - 1) : lane() % 8;
    const std::byte* x =
        stage + kTiles * kTileBytes + token * kTokenPitch + 2 * warp_col() + lane() / 8 * 16;

    TileReader<Id, kWarpCols> readers[kWarpTiles];
#pragma unroll
    for (int t = 0; t < kWarpTiles; ++t) {
      const std::byte* tile = tiles + t * kTileBytes;
      readers[t] = TileReader<Id, kWarpCols>(tile, tile + kGroupsAt, tile + kSupersAt,
                                             args_.weights, warp_col());
    }
#pragma unroll
    for (int col = 0; col < kWarpCols; col += 32) {
      uint32_t a[2][kWarpTiles][4];
#pragma unroll
      for (int step = 0; step < 2; ++step) {
#pragma unroll
        for (int t = 0; t < kWarpTiles; ++t) readers[t].read(a[step][t], col + 16 * step);
      }
#pragma unroll
      for (int n = 0; n < kTokens / 8; ++n) {
        uint32_t b[4];
        load_matrices(b, x + n * 8 * kTokenPitch + 2 * col);
#pragma unroll
        for (int step = 0; step < 2; ++step) {
#pragma unroll
          for (int t = 0; t < kWarpTiles; ++t) {
            constexpr auto mma = Decode::kUsesF16 ? mma_f16 : mma_bf16;
            mma(sums_[t][n], a[step][t], b[2 * step], b[2 * step + 1]);
          }
        }
      }
    }
  }

  PACKDOT_DEVICE void store_sums(float* sums) const {
    float* own =
        sums + (k_warp() * kTokens + lane() % 4 * 2) * kSumsPitch + warp_tile() * 8 + lane() / 4;
#pragma unroll
    for (int t = 0; t < kWarpTiles; ++t) {
#pragma unroll
      for (int n = 0; n < kTokens / 8; ++n) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          own[(n * 8 + i % 2) * kSumsPitch + (i / 2 * kTiles + t) * 8] = sums_[t][n][i];
        }
      }
    }
  }

  /// Adds the warps' partial sums in a fixed order.
  PACKDOT_DEVICE void write(const float* sums) const {
    constexpr int kHalf = kTiles * 8;
    constexpr int kStep = kThreads / kHalf;
    const int column = threadIdx.x % kHalf;
    const int own = threadIdx.x / kHalf;
    const auto sums_of = [&](int m) {
      float2 total = {};
#pragma unroll
      for (int part = 0; part < kKWarps; ++part) {
        const float* from = sums + (part * kTokens + m - first_token_) * kSumsPitch + column;
        total += {from[0], from[kHalf]};
      }
      return total;
    };
    write_outputs<std::clamp(kTokens / kStep, 1, 8)>(
        args_.epilogue, args_.weights.expert(expert_), first_tile_ * 8 + column,
        {first_token_ + own, first_token_ + tokens_, kStep}, sums_of);
  }

  const MatmulArgs& args_;
  std::byte* shared_;
  int first_token_;
  int first_tile_;
  int tokens_;
  int expert_ = 0;
  int stage_bytes_;
  float sums_[kWarpTiles][kTokens / 8][4] = {};
};

template <SchemeId Id, int ShapeIndex>
__global__ void __launch_bounds__(MatmulBlock<Id, ShapeIndex>::kThreads,
                                  MatmulBlock<Id, ShapeIndex>::kResident)
    matmul(const __grid_constant__ MatmulArgs args) {
  extern __shared__ __align__(16) std::byte shared[];
  MatmulBlock<Id, ShapeIndex>(args, shared).run();
}

}  // namespace packdot::cuda
