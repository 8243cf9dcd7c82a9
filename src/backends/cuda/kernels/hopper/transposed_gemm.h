// Hopper's transposed product.
#pragma once

#include <cuda.h>

#include "backends/cuda/kernels/hopper/resources.h"
#include "backends/cuda/kernels/transposed.h"

namespace packdot::cuda {

/// A block's shared memory: a ring of slots, the packed tiles of one stage, and the barriers. A
/// stage fills two slots, one for each half of its tiles' rows. A slot has a swizzled row of x for
/// each token, and then the decoded weights.
struct TransposedGemmPlan {
  static constexpr int kRows = kPanelBytes / 2;  ///< of the matrix, in a slot
  static constexpr TransposedShape kShape = {.tokens = 256, .stage_tiles = kRows / 8, .cluster = 2};
  static constexpr int kThreads = 3 * kWarpgroup;
  static constexpr int kSlots = 4;
  static constexpr int kTokenBytes = kShape.tokens * kPanelBytes;
  static constexpr int kSlotBytes = kTokenBytes + kRows * TransposedShape::kCols * 2;
  static constexpr int kTilesAt = kSlots * kSlotBytes;
  static constexpr int kBarrierBytes = 128;

  StagedTile tile;

  constexpr explicit TransposedGemmPlan(SchemeId id)
      : tile(scheme_of(id), TransposedShape::kCols) {}

  constexpr int barriers_at() const { return kTilesAt + kShape.stage_tiles * tile.bytes(); }
  constexpr int shared_bytes() const { return barriers_at() + kBarrierBytes; }
  constexpr bool fits() const { return shared_bytes() <= kWholeSharedBytes; }
};

struct TransposedGemmArgs {
  CUtensorMap x[2];  ///< for each half of the rows, in boxes of the tokens that a block copies
  TransposedArgs product;
};

struct TransposedGemmKernels {
  Kernel<TransposedGemmArgs> gemm;  ///< null unless its plan fits
};

}  // namespace packdot::cuda
