// Hopper's two products, matvec for up to 16 tokens and gemm for more, and their grouped forms.
#pragma once

#include <cuda.h>

#include <numeric>

#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/kernels/hopper/resources.h"

namespace packdot::cuda {

/// A kernel's part in programmatic dependent launch. The segments of a stacked matrix do not depend
/// on each other, so their kernels can run together.
enum class Turn : uint8_t {
  Alone,
  Leads,    ///< lets the next kernel start only once the activations are there
  Follows,  ///< so need not wait until it ends
};

inline constexpr std::array kMatvecTokens = {4, 8, 16};

/// A matvec block's shared memory: its barriers, the warps' partial sums, any grid, a ring of
/// stages with `cols` columns of one tile each, and all of the activations.
struct MatvecPlan {
  /// Up to this many tokens, every block can afford to normalise and round them for itself.
  static constexpr int kRawTokens = kMatvecTokens[0];
  static constexpr int kWriters = 2;
  static constexpr int kMostStages = 24;
  static constexpr int kSumsAt = 768;

  int tokens;
  int warps;  ///< that multiply, each its own columns of a stage
  int warp_cols;
  StagedTile stage;
  int grid_bytes;

  /// At 1 and 2 bits and for grids, decoding is the limit, not memory, and more warps hide its
  /// latencies.
  constexpr MatvecPlan(const Scheme& scheme, int most_tokens)
      : tokens(most_tokens),
        warps(scheme.bits <= 2 || scheme.has_grid() ? 16 : 8),
        warp_cols(scheme.bits < 8 ? 256 : std::max(1024 / scheme.bits, kSlab)),
        stage(scheme, warps * warp_cols),
        grid_bytes(GridSlab{scheme.grid}.table_bytes()) {}

  constexpr int threads() const { return (warps + kWriters + 1) * kWarp; }
  constexpr int grid_at() const { return kSumsAt + kWriters * warps * tokens * kTileRows * 4; }
  constexpr int ring_at() const { return grid_at() + grid_bytes; }
  /// The padding puts the tokens in different banks.
  static constexpr int token_pitch(int cols) { return 2 * cols + 16; }
  constexpr int stages(int shared_bytes, int staged_tokens, int cols) const {
    const int room = shared_bytes - ring_at() - staged_tokens * token_pitch(cols);
    return std::min(room / stage.bytes(), kMostStages);
  }
};

struct MatvecArgs {
  TiledMatrix weights;  ///< of whole slabs
  Rows x;               ///< aligned; in the scheme's Operand, or up to kRawTokens in F32
  const float* norm;    ///< aligned, or null; only with F32 activations
  float eps;
  int tokens;
  int stages;
  Turn turn;
  Epilogue epilogue;
};

/// Shared memory has a header and each team's ring. A stage holds a whole tile and its partial
/// sums.
struct GroupedMatvecArgs {
  static constexpr int kWarpCols = 256;
  static constexpr int kMostWarps = 20;
  static constexpr int kMostSplits = 16;
  static constexpr int kMostStages = 64;  ///< of all teams
  static constexpr int kMostPairs = 1024;
  static constexpr int kHeaderBytes = 7424;
  /// After a tile. Lanes load the scales of four groups at once, and drop those beyond its end.
  static constexpr int kGapBytes = 512;

  /// Of whole slabs. Both products write a row of F32 or BF16 for each pair.
  ExpertProduct product;
  int pairs;
  int splits;  ///< the warps of a team that multiply
  int teams;
  int stages;  ///< of each team
  /// The product that follows on the same lists, if any.
  struct {
    TiledMatrix weights;
    int teams;
    int prefetched;  ///< the tiles of each team
  } next;

  constexpr int sums_at() const { return product.weights.tile_bytes + kGapBytes; }
  constexpr int stage_bytes() const { return sums_at() + splits * kWarp * 16; }
};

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
  /// What a block needs to receive its share of a cluster's sums.
  constexpr int inbox_bytes(int splits) const {
    return (tokens / 8 + splits - 1) / splits * splits * tiles() * kWarp * 16;
  }
};

/// The last is there for products with few rows, whose jobs of 128 or 256 tokens would leave the
/// last wave half empty.
inline constexpr std::array<GemmShape, 7> kGemmShapes = {{
    {.tokens = 16, .warp_tiles = 1, .resident = 2},
    {.tokens = 32, .warp_tiles = 1, .resident = 2},
    {.tokens = 64, .warp_tiles = 1, .resident = 2},
    {.tokens = 128, .warp_tiles = 1, .resident = 1},
    {.tokens = 128, .warp_tiles = 2, .resident = 1},
    {.tokens = 256, .warp_tiles = 1, .resident = 1},
    {.tokens = 144, .warp_tiles = 2, .resident = 1, .bytes_only = true},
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
  Windows windows;
  Turn turn;
  Epilogue epilogue;
  /// For a grouped product, whose maps of weights have the experts as a third axis, and whose
  /// second map of x has boxes of half a run. Unless it leads, the list must be there when it
  /// starts.
  ExpertRuns runs;
};

struct HopperKernels {
  std::array<Kernel<MatvecArgs>, kMatvecTokens.size()> matvec;
  Kernel<GroupedMatvecArgs> grouped_matvec;
  std::array<Kernel<GemmArgs>, kGemmShapes.size()> gemm;          ///< null unless has_gemm
  std::array<Kernel<GemmArgs>, kGemmShapes.size()> grouped_gemm;  ///< likewise
};

}  // namespace packdot::cuda
