// Hopper's product for up to 16 tokens, and its grouped form.
#pragma once

#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/kernels/hopper/resources.h"
#include "backends/cuda/kernels/range_matvec.h"

namespace packdot::cuda {

inline constexpr std::array kMatvecTokens = {MatvecArgs::kRawTokens, 8, 16};

/// A matvec block's shared memory: its barriers, the warps' partial sums, any grid, a ring of
/// stages with `cols` columns of one tile each, and all of the activations.
struct MatvecPlan {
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

struct MatvecKernels {
  std::array<Kernel<MatvecArgs>, kMatvecTokens.size()> matvec;
  Kernel<GroupedMatvecArgs> grouped_matvec;
};

}  // namespace packdot::cuda
