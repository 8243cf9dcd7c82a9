// Hopper's product for many tokens, and its grouped form.
#pragma once

#include <cuda.h>

#include <numeric>

#include "backends/cuda/kernels/hopper/resources.h"
#include "backends/cuda/kernels/linear.h"
#include "backends/cuda/kernels/turn.h"

namespace packdot::cuda {

/// A gemm block has two warpgroups that multiply, each `warp_tiles` tiles a warp by all its tokens.
struct GemmShape {
  static constexpr int kWarps = 8;

  int tokens;
  int warp_tiles;
  int resident;             ///< blocks that fit a multiprocessor
  bool bytes_only = false;  ///< its sums leave too few registers to decode weights

  constexpr int tiles() const { return kWarps * warp_tiles; }
  constexpr int rows() const { return tiles() * kTileRows; }
  /// Two more warps copy. To give up their registers, they must be part of a whole warpgroup.
  constexpr int threads() const { return (kWarps + (resident == 1 ? 4 : 2)) * kWarp; }
  /// Whether TMA can store the outputs, which it does this many tokens at a time.
  constexpr bool stores_in_bulk() const { return resident == 1; }
  constexpr int chunk_tokens() const { return std::gcd(64 / warp_tiles, tokens); }
  /// The N of the products for a job with `count` tokens.
  constexpr int width_for(int count) const {
    const int step = count > 160          ? 32
                     : count > tokens / 2 ? 16
                                          : std::clamp(tokens / 32 * 16, 16, 64);
    return std::min((count + step - 1) / step * step, tokens);
  }
  /// The next narrower one, or 0.
  constexpr int width_below(int width) const {
    for (int count = width; count > 0; --count) {
      if (width_for(count) < width) return width_for(count);
    }
    return 0;
  }
  /// What a block needs to receive its share of a cluster's sums.
  constexpr int inbox_bytes(int splits) const {
    return (tokens / 8 + splits - 1) / splits * splits * tiles() * kWarp * 16;
  }
};

/// Those of 144 tokens are there for products whose jobs of 128 or 256 would leave the last wave
/// half empty, as just past a power of two.
inline constexpr std::array<GemmShape, 8> kGemmShapes = {{
    {.tokens = 16, .warp_tiles = 1, .resident = 2},
    {.tokens = 32, .warp_tiles = 1, .resident = 2},
    {.tokens = 64, .warp_tiles = 1, .resident = 2},
    {.tokens = 128, .warp_tiles = 1, .resident = 1},
    {.tokens = 128, .warp_tiles = 2, .resident = 1},
    {.tokens = 256, .warp_tiles = 1, .resident = 1},
    {.tokens = 144, .warp_tiles = 2, .resident = 1, .bytes_only = true},
    {.tokens = 144, .warp_tiles = 1, .resident = 1},
}};

/// Two schemes run on the tensor cores for bytes.
constexpr Operand gemm_operand_of(SchemeId id) {
  if (id == SchemeId::Fp8A8) return Operand::E4m3;
  return operand_of(id) == Operand::Int8 ? Operand::Bytes : operand_of(id);
}

/// A box of TMA has rows of at most 256 elements of 8 bytes.
inline constexpr int kMostBoxBytes = 2048;

constexpr bool has_gemm(SchemeId id, const GemmShape& shape = kGemmShapes[0]) {
  return geometry_of(scheme_of(id)).slab_bytes() <= kMostBoxBytes &&
         (!shape.bytes_only || is_in_bytes(gemm_operand_of(id)));
}

/// Runs of experts up to this long are stored from registers. Longer ones are stored in bulk, and
/// so start at multiples of a chunk.
inline constexpr int kMostUnpaddedRun = 64;
inline constexpr int kPaddedRunStep = 32;

constexpr bool has_grouped_gemm(SchemeId id, const GemmShape& shape) {
  return has_gemm(id, shape) && (shape.stores_in_bulk() ? shape.chunk_tokens() == kPaddedRunStep
                                                        : shape.tokens <= kMostUnpaddedRun);
}

/// The outputs of each token in a box that TMA stores.
inline constexpr int kBoxRows = 32;

/// A gemm block's shared memory: the ring's activations, its weights, the warpgroups' boxes of
/// outputs, their token scales, and the barriers. A stage's weights are the codes of all its tiles,
/// then their groups, then their supers.
struct GemmPlan {
  static constexpr int kMostStages = 16;
  static constexpr int kBarrierBytes = (kMostStages + 1) * 16;

  GemmShape shape;
  int panel_cols;  ///< activations lie in panels of one swizzled row for each token
  StagedTile tile;
  int boxes_bytes = 0;  ///< of one warpgroup
  int stages = 0;

  constexpr GemmPlan(SchemeId id, const GemmShape& block)
      : shape(block),
        panel_cols(kPanelBytes / (is_in_bytes(gemm_operand_of(id)) ? 1 : 2)),
        tile(scheme_of(id), 2 * panel_cols / block.warp_tiles) {
    // Long stages cost fewer barriers, and room for more boxes fewer waits; but four stages, to
    // cover the latency of memory, come first.
    if (block.stores_in_bulk())
      boxes_bytes = 2 * block.warp_tiles * block.chunk_tokens() * kBoxRows * 4;
    if (stages_that_fit() < 4 || tile.code_bytes > kMostBoxBytes)
      tile = {scheme_of(id), panel_cols};
    boxes_bytes *= 2;
    if (stages_that_fit() < 4) boxes_bytes /= 2;
    stages = std::min(stages_that_fit(), kMostStages);
  }

  constexpr int token_bytes() const { return tile.cols / panel_cols * shape.tokens * kPanelBytes; }
  constexpr int weight_bytes() const { return shape.tiles() * tile.bytes(); }
  constexpr int scales_bytes() const { return shape.stores_in_bulk() ? 4 * shape.tokens : 0; }
  constexpr int weights_at() const { return stages * token_bytes(); }
  constexpr int boxes_at() const { return (weights_at() + stages * weight_bytes() + 1023) & ~1023; }
  constexpr int scales_at() const { return boxes_at() + 2 * boxes_bytes; }
  constexpr int barriers_at() const { return scales_at() + 2 * scales_bytes(); }
  constexpr int shared_bytes() const { return barriers_at() + kBarrierBytes; }

 private:
  constexpr int stages_that_fit() const {
    const int all = shape.resident == 1 ? kWholeSharedBytes : kHalfSharedBytes;
    const int ring = (all - 2 * (boxes_bytes + scales_bytes()) - kBarrierBytes) & ~1023;
    return ring / (token_bytes() + weight_bytes());
  }
};

/// Makes a product with BF16 weights a 3×3 convolution. x is then a picture, and TMA
/// gathers the nine taps around each pixel into a token.
struct Windows {
  int width = 0;     ///< of the picture; 0 for a plain product
  int channels = 0;  ///< whole panels
};

struct GemmArgs {
  /// [tokens, cols] in the scheme's operand, in boxes of the tokens that a block copies, and of the
  /// last few. TMA is slow to fill rows with zeros, and nobody reads their sums.
  CUtensorMap x[2];
  CUtensorMap codes;  ///< these three are [tiles, the bytes of that run / 8]
  CUtensorMap groups;
  CUtensorMap supers;
  CUtensorMap y[2];  ///< [tokens, half rows] for each half; only `in_bulk`
  TiledMatrix weights;
  int tokens;
  int splits;  ///< the blocks of a cluster, which divide K (split-K)
  /// Whether TMA stores the outputs. Then there is no residual, and a block may take
  /// several jobs; otherwise a cluster takes one.
  bool in_bulk;
  /// Only `in_bulk`, and with an even number of blocks of rows. Two blocks then take the same
  /// tokens, and each copies half of them to both, which spares L2 a third or more of its traffic.
  bool paired;
  bool reads_once;  ///< each weight, which then need not displace code and activations from L2
  Windows windows;
  Turn turn;
  Epilogue epilogue;
  /// For a grouped product, whose maps of weights have the experts as a third axis, and whose
  /// second map of x has boxes of half a run. Unless it leads, the list must be there when it
  /// starts.
  ExpertRuns runs;
};

struct GemmKernels {
  std::array<Kernel<GemmArgs>, kGemmShapes.size()> gemm;          ///< null unless has_gemm
  std::array<Kernel<GemmArgs>, kGemmShapes.size()> grouped_gemm;  ///< likewise
};

}  // namespace packdot::cuda
