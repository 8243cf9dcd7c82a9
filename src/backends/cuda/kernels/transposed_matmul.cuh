// TransposedLinear on any GPU. Packed tiles and activations stream through a ring in shared memory.
// A warp takes one slab for half of the block's tokens: it decodes the slab of each tile as matmul
// would, and transposes the fragments in its registers.
#pragma once

#include "backends/cuda/kernels/tile_reader.cuh"
#include "backends/cuda/kernels/transposed_outputs.cuh"

namespace packdot::cuda {

template <SchemeId Id>
class TransposedMatmulBlock {
  static constexpr TransposedMatmulPlan plan() { return TransposedMatmulPlan(scheme_of(Id)); }

  static constexpr int kThreads = TransposedMatmulPlan::kThreads;
  static constexpr int kTokens = plan().shape.tokens;
  static constexpr int kWarpTokens = kTokens / 2;
  static constexpr int kTiles = plan().shape.stage_tiles;
  static constexpr int kStages = plan().stages();
  static constexpr int kStageBytes = plan().stage_bytes();
  static constexpr int kTileBytes = plan().tile.bytes();
  static constexpr int kGroupsAt = plan().tile.code_bytes;
  static constexpr int kSupersAt = plan().tile.supers_at();
  static constexpr int kTokensAt = plan().tokens_at();
  static constexpr int kTokenPitch = plan().token_pitch();
  static_assert(plan().shared_bytes() <= kPortableSharedBytes);

  using Sums = float[kSlab / 16][kWarpTokens / 2];

 public:
  PACKDOT_DEVICE TransposedMatmulBlock(const TransposedArgs& args, std::byte* shared)
      : args_(args), shared_(shared), job_(TransposedJobs(args, plan().shape)[blockIdx.x]) {}

  PACKDOT_DEVICE void run() const {
    start_next_kernel();
    wait_for_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) request(stage(i), job_.first_tile + i * kTiles);

    Sums sums = {};
#pragma unroll 1
    for (int first = job_.first_tile, i = 0; first < job_.end_tile; first += kTiles) {
      // One barrier says both that this stage has arrived and that the one before is free.
      wait_for_copies<kStages - 2>();
      __syncthreads();
      request(stage(i == 0 ? kStages - 1 : i - 1), first + (kStages - 1) * kTiles);
      if (job_.first_col + warp_col() < args_.weights.cols &&
          job_.first_token + warp_token() < args_.tokens) {
        const int tiles = min(args_.weights.tile_count() - first, kTiles);
#pragma unroll 1
        for (int tile = 0; tile < tiles; ++tile) multiply(sums, stage(i), tile);
      }
      i = i + 1 == kStages ? 0 : i + 1;
    }
    write_transposed(args_, job_, warp_col(), warp_token(), sums);
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  static PACKDOT_DEVICE int warp_col() { return threadIdx.x / kWarp % 2 * kSlab; }
  static PACKDOT_DEVICE int warp_token() { return threadIdx.x / kWarp / 2 * kWarpTokens; }
  PACKDOT_DEVICE std::byte* stage(int index) const { return shared_ + index * kStageBytes; }

  PACKDOT_DEVICE void request(std::byte* stage, int first_tile) const {
    if (first_tile < job_.end_tile) {
      request_weights(stage, first_tile);
      request_tokens(stage, first_tile);
    }
    commit_copies();
  }

  PACKDOT_DEVICE void request_weights(std::byte* stage, int first_tile) const {
    constexpr int kTeam = kThreads / kTiles;
    const TiledMatrix& w = args_.weights;
    const int tile = threadIdx.x / kTeam;
    if (first_tile + tile >= w.tile_count()) return;
    request_tile<Id, TransposedShape::kCols, kTeam>(stage + tile * kTileBytes, w,
                                                    w.tile(first_tile + tile), job_.first_col,
                                                    threadIdx.x % kTeam);
  }

  /// A token gets 16 bytes for the lower rows of each tile, and then as many for the upper ones.
  PACKDOT_DEVICE void request_tokens(std::byte* stage, int first_tile) const {
    constexpr int kTeam = 2 * kTiles;
    const int member = threadIdx.x % kTeam, tile = first_tile + member % kTiles;
    const int col = member / kTiles * args_.half_width() + 8 * tile;
    if (tile >= args_.weights.tile_count()) return;
#pragma unroll
    for (int first = 0; first < kTokens; first += kThreads / kTeam) {
      const int token = first + threadIdx.x / kTeam;
      copy_async(stage + kTokensAt + token * kTokenPitch + 16 * member,
                 args_.x.row(job_.first_token + token) + 2 * col,
                 job_.first_token + token < args_.tokens);
    }
  }

  PACKDOT_DEVICE void multiply(Sums& sums, const std::byte* stage, int tile) const {
    constexpr DType kType = Decoder<Id>::kUsesF16 ? DType::F16 : DType::BF16;
    const int token = warp_token() + lane() / 16 * 8 + lane() % 8;
    const std::byte* x =
        stage + kTokensAt + token * kTokenPitch + 16 * (lane() / 8 % 2 * kTiles + tile);
    uint32_t b[kWarpTokens / 16][4];
#pragma unroll
    for (int i = 0; i < kWarpTokens / 16; ++i) load_matrices(b[i], x + 16 * i * kTokenPitch);

    const std::byte* codes = stage + tile * kTileBytes;
    TileReader<Id, kSlab> reader(codes, codes + kGroupsAt, codes + kSupersAt, args_.weights,
                                 warp_col());
#pragma unroll
    for (int strip = 0; strip < kSlab / 16; ++strip) {
      uint32_t w[4];
      reader.read(w, 16 * strip);
      const uint32_t a[4] = {transpose_matrix(w[0]), transpose_matrix(w[2]), transpose_matrix(w[1]),
                             transpose_matrix(w[3])};
#pragma unroll
      for (int octet = 0; octet < kWarpTokens / 8; ++octet) {
        const uint32_t* halves = &b[octet / 2][octet % 2 * 2];
        mma_of<kType>(reinterpret_cast<float(&)[4]>(sums[strip][4 * octet]), a, halves[0],
                      halves[1]);
      }
    }
  }

  const TransposedArgs& args_;
  std::byte* shared_;
  TransposedJob job_;
};

template <SchemeId Id>
__global__ void __launch_bounds__(TransposedMatmulPlan::kThreads, TransposedMatmulPlan::kResident)
    transposed_matmul(const __grid_constant__ TransposedArgs args) {
  extern __shared__ __align__(16) std::byte shared[];
  TransposedMatmulBlock<Id>(args, shared).run();
}

}  // namespace packdot::cuda
