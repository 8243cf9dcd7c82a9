// How folded_gemm's sums become outputs. Its tokens are the MMA's rows: lane 4g + t of warp w holds
// tokens 16w + g and 16w + g + 8 of a chunk, and its sums 8j to 8j + 7 are the fragments of tile
// j's lower rows and of its upper ones.
#pragma once

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/hopper/folded_gemm.h"
#include "backends/cuda/kernels/hopper/gemm_jobs.cuh"
#include "backends/cuda/kernels/hopper/ptx.cuh"

namespace packdot::cuda {

inline constexpr int kFoldedRows = FoldedPlan::kShape.rows();
using FoldedSums = float[FoldedPlan::kMostPieces][kFoldedRows / 2];

/// As BulkOutputs. A *round* stages a chunk's box of lower rows and its box of upper ones.
class FoldedOutputs {
  static constexpr int kChunk = FoldedPlan::kChunk;
  static constexpr int kBoxTiles = kBoxRows / 8;
  static constexpr int kChunkRounds = kFoldedRows / 2 / kBoxRows;

 public:
  using RowPairs = RowPair[kFoldedRows / 2];

  /// `boxes` and `rows` are the warpgroup's own. It fills the latter at once, so that the products
  /// hide the loads.
  PACKDOT_DEVICE FoldedOutputs(const FoldedGemmArgs& args, const GemmJob& job, int warp,
                               std::byte* boxes, RowPairs& rows)
      : args_(args.gemm), job_(job), warp_(warp), boxes_(boxes), rows_(rows) {
    if (member() >= kFoldedRows / 2) return;
    const int lower = min(job.first_tile * 8 + member(), args_.weights.half_rows() - 1);
    const float2 factors = __ldg(reinterpret_cast<const float2*>(args.factors) + lower);
    const auto step = [](float factor) { return factor == 0.0F ? 0.0F : fast_reciprocal(factor); };
    RowPair own(args_.epilogue, args_.weights, lower);
    own.scale({step(factors.x), step(factors.y)});
    rows[member()] = own;
  }

  PACKDOT_DEVICE void write(const FoldedSums& sums) const {
    const Epilogue& e = args_.epilogue;
    // One copy of this code serves all rounds; only the choice of registers is unrolled.
#pragma unroll 1
    for (int round = 0; round < FoldedPlan::kMostPieces * kChunkRounds; ++round) {
      const int token = round / kChunkRounds * FoldedPlan::kPiece + warp_ / 4 * kChunk;
      const int first = round % kChunkRounds * kBoxRows;
      if (token >= job_.tokens) break;
      Values values = {};
#pragma unroll
      for (int each = 0; each < FoldedPlan::kMostPieces * kChunkRounds; ++each) {
        if (each != round) continue;
        const float* own = sums[each / kChunkRounds] + each % kChunkRounds * 8 * kBoxTiles;
#pragma unroll
        for (int i = 0; i < 4 * kBoxTiles; ++i)
          values[i / 4][i % 4] = {own[i / 4 * 8 + i % 4], own[i / 4 * 8 + i % 4 + 4]};
        asm volatile("");  // keeps the branches from becoming a select for every register
      }
      if (member() == 0) wait_for_stores_to_read();
      sync_warpgroup(warp_);
      // The usual endings get code without a branch.
      if (!e.swiglu) {
        finish(values, first, false);
      } else if (e.activation == Activation::Silu) {
        finish(values, first, true);
      } else {
        finish(values, first, true, e.activation);
      }
      with_constant_type(e.y.type, [&](DType type) { stage(values, type); });
      fence_proxy_async();
      sync_warpgroup(warp_);
      if (member() == 0) store(job_.first_tile * 8 + first, job_.first_token + token);
    }
  }

  /// Shared memory has to outlast the copies.
  static PACKDOT_DEVICE void drain() {
    if (member() == 0) wait_for_stores_to_read();
  }

 private:
  /// A fragment for each tile, of the lower row and the upper.
  using Values = float2[kBoxTiles][4];
  static constexpr int kUpperBoxAt = FoldedPlan::kBoxesBytes / 2;

  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  static PACKDOT_DEVICE int member() { return threadIdx.x % kWarpgroup; }

  PACKDOT_DEVICE void finish(Values& values, int first, bool swiglu,
                             Activation activation = {}) const {
#pragma unroll
    for (int i = 0; i < 2 * kBoxTiles; ++i) {
      const RowPair rows = rows_[first + i / 2 * 8 + lane() % 4 * 2 + i % 2];
#pragma unroll
      for (int at = i % 2; at < 4; at += 2)
        values[i / 2][at] = rows.finish(values[i / 2][at], 1.0F, swiglu, activation);
    }
  }

  PACKDOT_DEVICE void stage(const Values& values, DType type) const {
    const int size = type == DType::F32 ? 4 : 2, pitch = kBoxRows * size;
    const int token = warp_ % 4 * 16 + lane() / 4;
    const int swizzle = token * pitch / 128 % (pitch / 16) * 16;
#pragma unroll
    for (int i = 0; i < 2 * kBoxTiles; ++i) {
      const float2* pair = &values[i / 2][i % 2 * 2];
      std::byte* to =
          boxes_ + (token + i % 2 * 8) * pitch + ((i / 2 * 8 + lane() % 4 * 2) * size ^ swizzle);
      store_aligned<2>(to, type, {pair[0].x, pair[1].x});
      if (!args_.epilogue.swiglu) store_aligned<2>(to + kUpperBoxAt, type, {pair[0].y, pair[1].y});
    }
  }

  PACKDOT_DEVICE void store(int row, int token) const {
    const Epilogue& e = args_.epilogue;
    store_box(args_.y[0], row, token, boxes_, e.adds);
    if (!e.swiglu) store_box(args_.y[1], row, token, boxes_ + kUpperBoxAt, e.adds);
    commit_stores();
  }

  const GemmArgs& args_;
  GemmJob job_;
  int warp_;
  std::byte* boxes_;
  const RowPairs& rows_;
};

}  // namespace packdot::cuda
