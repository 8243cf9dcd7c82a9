// The kernels that read packed weights, and the block shapes of the matmul.
#pragma once

#include <array>

#include "backends/cuda/kernels/kernel.h"
#include "backends/cuda/layout.h"
#include "packdot/ops.h"

namespace packdot::cuda {

/// How a block's warps divide its work. Each warp multiplies `warp_tiles` tiles by all of the
/// block's tokens. Warps that divide K instead of rows keep every multiprocessor busy on a small
/// product, and add their sums in a fixed order.
struct BlockShape {
  int tokens;
  int warp_tiles;
  int row_warps;
  int k_warps;
  int warp_bits = 16;  ///< a warp takes up to warp_bits / Scheme::bits slabs of a stage
  int resident = 1;    ///< blocks meant to share a multiprocessor
  bool bytes = false;  ///< whether it uses the integer tensor cores

  constexpr int threads() const { return row_warps * k_warps * kWarp; }
  constexpr int tiles() const { return warp_tiles * row_warps; }
  constexpr int rows() const { return tiles() * kTileRows; }
  constexpr int warp_slabs(const Scheme& scheme) const {
    const int slabs = warp_bits / scheme.bits;
    return slabs >= 4 && tokens == 8 ? 4 : slabs >= 2 ? 2 : 1;
  }
  /// With half as many weights in a stage.
  constexpr BlockShape halved() const {
    BlockShape half = *this;
    (warp_tiles > 1 ? half.warp_tiles : k_warps > 1 ? half.k_warps : half.row_warps) /= 2;
    if (warp_tiles > 1 && k_warps > 1) half.k_warps /= 2, half.row_warps *= 2;
    return half;
  }
};

inline constexpr std::array<BlockShape, 8> kBlockShapes = {{
    {.tokens = 8, .warp_tiles = 1, .row_warps = 1, .k_warps = 8, .warp_bits = 32, .resident = 2},
    {.tokens = 8, .warp_tiles = 2, .row_warps = 2, .k_warps = 4, .warp_bits = 12, .resident = 2},
    {.tokens = 16, .warp_tiles = 2, .row_warps = 1, .k_warps = 8, .warp_bits = 12, .resident = 1},
    {.tokens = 16, .warp_tiles = 2, .row_warps = 2, .k_warps = 4, .warp_bits = 12, .resident = 2},
    {.tokens = 32, .warp_tiles = 2, .row_warps = 2, .k_warps = 4, .warp_bits = 1, .resident = 1},
    {.tokens = 64, .warp_tiles = 2, .row_warps = 2, .k_warps = 4, .warp_bits = 1, .resident = 1},
    {.tokens = 128, .warp_tiles = 2, .row_warps = 4, .k_warps = 2, .warp_bits = 12, .resident = 1},
    {.tokens = 128, .warp_tiles = 2, .row_warps = 8, .k_warps = 1, .warp_bits = 8, .resident = 1},
}};

/// For W8A8, and for weights that are folded.
inline constexpr std::array<BlockShape, 4> kByteShapes = {{
    {.tokens = 64, .warp_tiles = 1, .row_warps = 4, .k_warps = 2, .bytes = true},
    {.tokens = 64, .warp_tiles = 2, .row_warps = 4, .k_warps = 2, .bytes = true},
    {.tokens = 128, .warp_tiles = 1, .row_warps = 8, .k_warps = 1, .bytes = true},
    {.tokens = 128, .warp_tiles = 2, .row_warps = 8, .k_warps = 1, .bytes = true},
}};

/// A block's shared memory: a ring of stages, each with some columns of its tiles and tokens, and
/// for folded weights the tokens' scales. When K is done, the warps' partial sums take its place.
struct Pipeline {
  BlockShape shape;  ///< smaller than the one asked for, if the scheme's weights are too large
  bool folded;
  int warp_slabs;
  StagedTile tile;
  int stages = 0;

  constexpr Pipeline(const Scheme& scheme, const BlockShape& block)
      : shape(block),
        folded(block.bytes && scheme.scale != ScaleKind::None),
        warp_slabs(block.warp_slabs(scheme)),
        tile(scheme, kSlab) {
    const int budget = (kPortableSharedBytes + 1024) / block.resident - 1024;
    // Long stages cost fewer barriers, but three cover the latency of memory better than two.
    while (true) {
      tile = {scheme, shape.k_warps * warp_slabs * kSlab};
      stages = std::clamp(budget / stage_bytes(), 2, 4);
      if (stages == 2 && warp_slabs > 1 && !folded) {
        warp_slabs /= 2;
      } else if (stages * stage_bytes() > kPortableSharedBytes) {
        shape = shape.halved();
      } else {
        break;
      }
    }
  }

  constexpr int token_bytes() const { return tile.cols * (shape.bytes ? 1 : 2); }
  /// 16 bytes of padding put the eight rows that ldmatrix reads in different banks.
  constexpr int token_pitch() const { return token_bytes() + 16; }
  constexpr int tokens_at() const { return shape.tiles() * tile.bytes(); }
  constexpr int scales_at() const { return tokens_at() + shape.tokens * token_pitch(); }
  constexpr int stage_bytes() const {
    return scales_at() + (folded ? shape.k_warps * shape.tokens * 4 : 0);
  }
  /// In floats; the padding again avoids bank conflicts.
  constexpr int sums_pitch() const { return shape.rows() + 4; }
  constexpr int sums_bytes(int tokens) const { return shape.k_warps * tokens * sums_pitch() * 4; }
  /// The tokens whose sums are in shared memory at a time.
  constexpr int chunk_tokens() const {
    return sums_bytes(shape.tokens) <= kPortableSharedBytes ? shape.tokens : shape.tokens / 2;
  }
  constexpr int shared_bytes() const {
    return std::max(stages * stage_bytes(), sums_bytes(chunk_tokens()));
  }
};

/// What follows the product, as Linear describes it. Columns count from the segment's first row.
struct Epilogue {
  const float* token_scales;  ///< null if all are 1
  Rows bias;                  ///< has a row for each expert
  Rows gate;
  Rows residual;
  Rows y;
  bool swiglu;
  Activation activation;
  /// In place of a residual that is y itself, in F32: memory then adds, and nobody waits for a
  /// load. Each element gets one addition, so the result does not depend on any order.
  bool adds;

  /// All that a grouped product has, so that a kernel needs no code for the rest.
  constexpr Epilogue grouped() const {
    return {.bias = bias, .y = y, .swiglu = swiglu, .activation = activation};
  }
};

/// Neighbouring rows of a grouped product that have the same expert.
struct alignas(8) ExpertRun {
  int32_t first_token;
  int16_t tokens;  ///< 0 past the last run
  int16_t expert;
};

/// Makes a product a grouped one. An earlier kernel writes the list.
struct ExpertRuns {
  ExpertRun* list = nullptr;
  int most = 0;    ///< the length of the list; 0 for a plain product
  int tokens = 0;  ///< the most in a run
};

struct MatmulArgs {
  TiledMatrix weights;
  Rows x;  ///< in the scheme's Operand; aligned, and zero from the last column to a multiple of 8
  int tokens;
  Epilogue epilogue;
  ExpertRuns runs;
  // For folded weights:
  const float* group_scales;  ///< of Operand::ByteGroups
  const float* fold_factors;  ///< as TiledWeights has them
};

inline constexpr int kEmbedThreads = 128;

/// A thread decodes a quarter of one slab of one token's row.
struct EmbedArgs {
  TiledMatrix table;
  const int32_t* ids;
  int64_t tokens;
  Rows y;
};

struct MatvecArgs;
struct PairMatvecArgs;
struct ExpertMatvecArgs;
struct HeadMatvecArgs;

struct SchemeKernels {
  std::array<Kernel<MatmulArgs>, kBlockShapes.size()> matmul;
  Kernel<EmbedArgs> embed;
  Kernel<PairMatvecArgs> pair_matvec;
  Kernel<ExpertMatvecArgs> expert_matvec;
  Kernel<HeadMatvecArgs> head_matvec;
  Kernel<MatvecArgs> range_matvec;
  // Not every scheme has these.
  Kernel<MatvecArgs> integer_matvec;
  std::array<Kernel<MatmulArgs>, kByteShapes.size()> byte_matmul;
};

}  // namespace packdot::cuda
