// What the kernels of TransposedLinear share. They compute yᵀ = weightsᵀ · xᵀ, so that the weights
// stay the MMA's 16-row operand. The sums run over the matrix's rows, a few tiles to a stage.
#pragma once

#include <algorithm>

#include "backends/cuda/kernels/kernel.h"
#include "backends/cuda/layout.h"

namespace packdot::cuda {

struct TransposedShape {
  static constexpr int kCols = 2 * kSlab;  ///< of y, in a job

  int tokens;  ///< in a job
  int stage_tiles;
  int cluster = 1;  ///< neighbouring jobs that have the same tokens and tiles
};

struct TransposedJob {
  int first_col;  ///< past the last, in a job that only fills up its cluster
  int first_token;
  int first_tile;
  int end_tile;
  int split;
};

struct TransposedArgs {
  TiledMatrix weights;
  /// Aligned, in bf16 or for Operand::ScaledF16 in f16, and with the rows' scales applied. Each
  /// half of the rows has half_width() columns, which are zero past its end.
  Rows x;
  int tokens;
  int splits = 1;  ///< of the rows (split-K), each with `tokens` rows of y to itself
  Rows y;          ///< takes whole pairs of columns, and is aligned to them

  constexpr int half_width() const { return weights.tile_count() * 8; }
};

/// Jobs that run at the same time share their tokens and weights through L2.
class TransposedJobs {
 public:
  constexpr TransposedJobs(const TransposedArgs& args, const TransposedShape& shape)
      : shape_(shape),
        splits_(args.splits),
        strips_(((args.weights.cols - 1) / (shape.cluster * TransposedShape::kCols) + 1) *
                shape.cluster),
        bands_((args.tokens - 1) / shape.tokens + 1),
        stages_((args.weights.tile_count() - 1) / shape.stage_tiles + 1) {}

  constexpr int64_t count() const { return int64_t{strips_} * bands_ * splits_; }
  constexpr int stages() const { return stages_; }

  constexpr TransposedJob operator[](int index) const {
    const int split = index / strips_ / bands_;
    return {index % strips_ * TransposedShape::kCols, index / strips_ % bands_ * shape_.tokens,
            first_tile(split), first_tile(split + 1), split};
  }

 private:
  constexpr int first_tile(int split) const {
    return stages_ * split / splits_ * shape_.stage_tiles;
  }

  TransposedShape shape_;
  int splits_;
  int strips_;
  int bands_;
  int stages_;
};

/// The portable kernel's shared memory: a ring of stages, each with some tiles and the tokens'
/// columns for them.
struct TransposedMatmulPlan {
  static constexpr int kThreads = 4 * kWarp;
  static constexpr int kResident = 2;

  TransposedShape shape;
  StagedTile tile;

  constexpr explicit TransposedMatmulPlan(const Scheme& scheme)
      : shape{.tokens = 128, .stage_tiles = scheme.bits < 8 ? 4 : 2},
        tile(scheme, TransposedShape::kCols) {}

  /// 16 bytes of padding put the eight rows that ldmatrix reads in different banks.
  constexpr int token_pitch() const { return shape.stage_tiles * kTileRows * 2 + 16; }
  constexpr int tokens_at() const { return shape.stage_tiles * tile.bytes(); }
  constexpr int stage_bytes() const { return tokens_at() + shape.tokens * token_pitch(); }
  constexpr int stages() const {
    return std::clamp(((kPortableSharedBytes + 1024) / kResident - 1024) / stage_bytes(), 2, 4);
  }
  constexpr int shared_bytes() const { return stages() * stage_bytes(); }
};

struct TransposedKernels {
  Kernel<TransposedArgs> matmul;
};

inline constexpr int kTransposedPassThreads = 256;

/// Makes TransposedArgs::x from any x. A block takes a token.
struct AlignHalvesArgs {
  TiledMatrix weights;
  Rows x;
  Rows y;
  float* scales;  ///< if not null, tokens are divided as for Operand::ScaledF16, by these
};

Kernel<AlignHalvesArgs> align_halves_kernel();

/// Makes any y from a TransposedArgs::y in F32. A thread takes kRun columns of a token.
struct AddSplitsArgs {
  static constexpr int kRun = 4;

  Rows sums;  ///< its rows are aligned, and have whole runs
  int splits;
  int tokens;
  int cols;
  const float* scales;  ///< of the tokens; null if all are 1
  Rows y;

  constexpr int runs() const { return (cols + kRun - 1) / kRun; }
};

Kernel<AddSplitsArgs> add_splits_kernel();

}  // namespace packdot::cuda
