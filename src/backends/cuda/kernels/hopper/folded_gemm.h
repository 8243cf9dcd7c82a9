// Hopper's product for many tokens on the integer tensor cores.
#pragma once

#include "backends/cuda/kernels/hopper/gemm.h"

namespace packdot::cuda {

/// Two warpgroups fold weights, and two multiply. A job has one or two *pieces* of tokens, and each
/// of the latter warpgroups takes a *chunk* of each piece.
///
/// Shared memory has a ring of stages, each with a group of columns of the tokens and of the folded
/// weights; the boxes of outputs; a ring of packed weights, laid out as in GemmPlan; and a header.
struct FoldedPlan {
  static constexpr int kChunk = 64;
  static constexpr int kPiece = 2 * kChunk;
  static constexpr int kMostPieces = 2;
  static constexpr GemmShape kShape = {kMostPieces * kPiece, 1, 1};
  static constexpr int kThreads = 4 * kWarpgroup;
  static constexpr int kStages = 3;
  static constexpr int kPackedStages = 3;
  static constexpr int kStageBytes = (kShape.tokens + kShape.rows()) * kByteGroup;
  static constexpr int kBoxesBytes = 2 * kChunk * kBoxRows * 4;  ///< of a warpgroup
  static constexpr int kBoxesAt = kStages * kStageBytes;
  static constexpr int kPackedAt = kBoxesAt + 2 * kBoxesBytes;
  static constexpr int kHeaderBytes = 8 * 1024;
  static_assert(padded_tokens(1) == kPiece && kShape.chunk_tokens() == kChunk);

  StagedTile tile;

  constexpr explicit FoldedPlan(SchemeId id) : tile(scheme_of(id), kByteGroup) {}

  constexpr int packed_bytes() const { return kShape.tiles() * tile.bytes(); }
  constexpr int header_at() const { return kPackedAt + kPackedStages * packed_bytes(); }
  constexpr int shared_bytes() const { return header_at() + kHeaderBytes; }
};

struct FoldedGemmArgs {
  /// In bulk. Only the first map of x is used, in boxes of the tokens of a piece that a block
  /// copies.
  GemmArgs gemm;
  const float* scales;   ///< of Operand::ByteGroups
  const float* factors;  ///< TiledWeights::fold_factors
  int job_tokens;
};

/// For the schemes that can_fold.
Kernel<FoldedGemmArgs> folded_gemm_kernel(SchemeId id);

}  // namespace packdot::cuda
