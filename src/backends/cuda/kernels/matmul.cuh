// The portable matmul, for every scheme and batch size, plain or grouped. Packed tiles and
// activations stream through a ring in shared memory; each warp decodes its tiles into registers
// and feeds the tensor cores.
#pragma once

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/warp_products.cuh"

namespace packdot::cuda {

template <SchemeId Id, bool Bytes, int ShapeIndex>
class MatmulBlock {
  static constexpr Pipeline pipeline() {
    return {scheme_of(Id), Bytes ? kByteShapes[ShapeIndex] : kBlockShapes[ShapeIndex]};
  }

  static constexpr int kTokens = pipeline().shape.tokens;
  static constexpr int kTiles = pipeline().shape.tiles();
  static constexpr int kWarpTiles = pipeline().shape.warp_tiles;
  static constexpr int kRowWarps = pipeline().shape.row_warps;
  static constexpr int kKWarps = pipeline().shape.k_warps;
  static constexpr int kWarpCols = pipeline().warp_slabs * kSlab;
  static constexpr int kCols = pipeline().tile.cols;
  static constexpr int kStages = pipeline().stages;
  static constexpr int kTileBytes = pipeline().tile.bytes();
  static constexpr int kTokenPitch = pipeline().token_pitch();
  static constexpr int kSumsPitch = pipeline().sums_pitch();
  static constexpr int kTokenBytes = pipeline().token_bytes();
  static constexpr int kTokensAt = pipeline().tokens_at();
  static constexpr int kScalesAt = pipeline().scales_at();
  static constexpr int kStageBytes = pipeline().stage_bytes();
  static constexpr int kChunk = pipeline().chunk_tokens();
  static constexpr int kElement = kTokenBytes / kCols;
  static constexpr bool kFolded = pipeline().folded;
  static_assert(kWarpCols <= kSuperGroup, "a warp reads one super-group a stage");
  static_assert(!kFolded || (kWarpCols == kByteGroup && kCols <= kSuperGroup));
  static_assert(pipeline().shared_bytes() <= kPortableSharedBytes);

  using Product =
      std::conditional_t<kFolded, FoldedProduct<Id, kWarpTiles, kTokens, kTokenPitch>,
                         PlainProduct<Id, Bytes, kWarpTiles, kTokens, kWarpCols, kTokenPitch>>;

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
  }

  PACKDOT_DEVICE void run() const {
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

    Product product(args_, first_tile_ + warp_tile());
    wait_for_copies<kStages - 1>();
    __syncthreads();
#pragma unroll 1
    for (int col = 0, i = 0; col < cols; col += kCols, i = i + 1 == kStages ? 0 : i + 1) {
      if (col + warp_col() < cols) product.multiply(own_part(stage(i)));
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
#pragma unroll 1
    for (int first = 0; first < tokens_; first += kChunk) {
      if (first > 0) __syncthreads();
      store_sums(sums, product, first);
      __syncthreads();
      write(sums, first_token_ + first, min(tokens_ - first, kChunk));
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  static PACKDOT_DEVICE int warp_tile() { return threadIdx.x / kWarp % kRowWarps * kWarpTiles; }
  static PACKDOT_DEVICE int k_warp() { return kKWarps == 1 ? 0 : threadIdx.x / kWarp / kRowWarps; }
  static PACKDOT_DEVICE int warp_col() { return k_warp() * kWarpCols; }
  PACKDOT_DEVICE std::byte* stage(int index) const { return shared_ + index * kStageBytes; }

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
    constexpr int kTeam = std::min(kTokenBytes / 16, kThreads);
    constexpr int kStep = kThreads / kTeam;
    static_assert(kTokens == 8 || kStep <= kTokens);
    const int own = threadIdx.x / kTeam;
    const std::byte* from = args_.x.row(first_token_ + own) + kElement * col;
    std::byte* to = stage + kTokensAt + own * kTokenPitch;
#pragma unroll
    for (int token = 0; token < kTokens; token += kStep, from += kStep * args_.x.pitch) {
      // Zeros for a missing token cost less than a branch, where it has a row to put them in.
      const bool present = token + own < tokens_;
      if (kTokens == 8 && !present) break;
      copy_run<kTokenBytes, kTeam>(to + token * kTokenPitch, from, threadIdx.x % kTeam,
                                   present ? kElement * (args_.weights.cols - col) : 0);
    }
    if (const int part = threadIdx.x / (kTokens / 4); kFolded && part < kKWarps) {
      const int group = col / kByteGroup + part;
      copy_async(stage + kScalesAt + 16 * threadIdx.x,
                 args_.group_scales + group * padded_tokens(args_.tokens) + first_token_ +
                     threadIdx.x % (kTokens / 4) * 4,
                 group * kByteGroup < args_.weights.cols);
    }
  }

  PACKDOT_DEVICE WarpStage own_part(const std::byte* stage) const {
    constexpr StagedTile kStaged = pipeline().tile;
    // Tokens with no row of their own repeat the last one, and their sums are dropped.
    const int token = kTokens == 8 ? min(lane() % 8, tokens_ - 1) : lane() % 8;
    return {stage + warp_tile() * kTileBytes, kStaged, warp_col(),
            stage + kTokensAt + token * kTokenPitch + kElement * warp_col() + lane() / 8 * 16,
            reinterpret_cast<const float*>(stage + kScalesAt) + k_warp() * kTokens};
  }

  /// Those of the chunk of tokens from `first` on.
  PACKDOT_DEVICE void store_sums(float* sums, const Product& product, int first) const {
    float* own =
        sums + (k_warp() * kChunk + lane() % 4 * 2) * kSumsPitch + warp_tile() * 8 + lane() / 4;
#pragma unroll
    for (int token = 0; token < kTokens; token += 8) {
      if (kChunk < kTokens && token / kChunk * kChunk != first) continue;
#pragma unroll
      for (int each = 0; each < 4 * kWarpTiles; ++each) {
        const int t = each / 4, i = each % 4;
        own[(token % kChunk + i % 2) * kSumsPitch + (i / 2 * kTiles + t) * 8] =
            product.sum(t, token / 8, i);
      }
    }
  }

  /// Adds the warps' partial sums in a fixed order.
  PACKDOT_DEVICE void write(const float* sums, int first, int count) const {
    constexpr int kHalf = kTiles * 8;
    constexpr int kStep = kThreads / kHalf;
    const int column = threadIdx.x % kHalf;
    const int own = threadIdx.x / kHalf;
    const auto sums_of = [&](int m) {
      float2 total = {};
#pragma unroll
      for (int part = 0; part < kKWarps; ++part) {
        const float* from = sums + (part * kChunk + m - first) * kSumsPitch + column;
        total += {from[0], from[kHalf]};
      }
      return total;
    };
    write_outputs<std::clamp(kChunk / kStep, 1, 8)>(args_.epilogue, args_.weights.expert(expert_),
                                                    first_tile_ * 8 + column,
                                                    {first + own, first + count, kStep}, sums_of);
  }

  const MatmulArgs& args_;
  std::byte* shared_;
  int first_token_;
  int first_tile_;
  int tokens_;
  int expert_ = 0;
};

template <SchemeId Id, bool Bytes, int ShapeIndex>
__global__ void __launch_bounds__(MatmulBlock<Id, Bytes, ShapeIndex>::kThreads,
                                  MatmulBlock<Id, Bytes, ShapeIndex>::kResident)
    matmul(const __grid_constant__ MatmulArgs args) {
  extern __shared__ __align__(16) std::byte shared[];
  MatmulBlock<Id, Bytes, ShapeIndex>(args, shared).run();
}

}  // namespace packdot::cuda
