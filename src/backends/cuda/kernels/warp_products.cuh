// What a warp of the matmul does with a stage: it multiplies `Cols` columns of `Tiles` tiles by
// `Tokens` tokens, whose rows are `Pitch` bytes apart, and keeps the sums.
#pragma once

#include "backends/cuda/kernels/folded_reader.cuh"
#include "backends/cuda/kernels/linear.h"
#include "backends/cuda/kernels/tile_reader.cuh"

namespace packdot::cuda {

/// A warp's part of a stage.
struct WarpStage {
  const std::byte* tiles;
  StagedTile staged;
  int col;              ///< its first, in the stage
  const std::byte* x;   ///< this lane's row for ldmatrix
  const float* scales;  ///< of the tokens, for folded weights

  template <class Reader>
  PACKDOT_DEVICE Reader reader(int index, const TiledMatrix& weights) const {
    const std::byte* tile = tiles + index * staged.bytes();
    return Reader(tile, tile + staged.code_bytes, tile + staged.supers_at(), weights, col);
  }
};

/// Weights decoded to 16 bits, or the bytes of W8A8 as they are.
template <SchemeId Id, bool Bytes, int Tiles, int Tokens, int Cols, int Pitch>
class PlainProduct {
  static constexpr int kStep = Bytes ? 32 : 16;

 public:
  PACKDOT_DEVICE PlainProduct(const MatmulArgs& args, int /*first_tile*/)
      : weights_(args.weights) {}

  PACKDOT_DEVICE void multiply(const WarpStage& stage) {
    TileReader<Id, Cols> readers[Tiles];
#pragma unroll
    for (int t = 0; t < Tiles; ++t) readers[t] = stage.reader<TileReader<Id, Cols>>(t, weights_);
#pragma unroll
    for (int col = 0; col < Cols; col += 2 * kStep) {
      uint32_t a[2][Tiles][4];
#pragma unroll
      for (int i = 0; i < 2 * Tiles; ++i) {
        const int step = i / Tiles, t = i % Tiles;
        if constexpr (Bytes) {
          readers[t].read_bytes(a[step][t], col + kStep * step);
        } else {
          readers[t].read(a[step][t], col + kStep * step);
        }
      }
#pragma unroll
      for (int n = 0; n < Tokens / 8; ++n) {
        uint32_t b[4];
        load_matrices(b, stage.x + n * 8 * Pitch + col / kStep * 32);
#pragma unroll
        for (int i = 0; i < 2 * Tiles; ++i) {
          const int step = i / Tiles, t = i % Tiles;
          mma(sums_[t][n], a[step][t], b[2 * step], b[2 * step + 1]);
        }
      }
    }
  }

  /// Element `i` of the MMA's fragment for tile `t` and the tokens from 8n on.
  PACKDOT_DEVICE float sum(int t, int n, int i) const { return static_cast<float>(sums_[t][n][i]); }

 private:
  using Sum = std::conditional_t<Bytes, int32_t, float>;

  static PACKDOT_DEVICE void mma(Sum (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (Bytes) {
      mma_s8(c, a, b0, b1);
    } else {
      Decoder<Id>::kUsesF16 ? mma_f16(c, a, b0, b1) : mma_bf16(c, a, b0, b1);
    }
  }

  const TiledMatrix& weights_;
  Sum sums_[Tiles][Tokens / 8][4] = {};
};

/// Weights folded to int8 in registers. Integer sums cannot cross a group of activations, so those
/// of each eight tokens are scaled and added to floats at once, and take few registers.
template <SchemeId Id, int Tiles, int Tokens, int Pitch>
class FoldedProduct {
  using Decode = Decoder<Id>;

 public:
  PACKDOT_DEVICE FoldedProduct(const MatmulArgs& args, int first_tile) : weights_(args.weights) {
#pragma unroll
    for (int t = 0; t < Tiles; ++t) {
      const int tile = min(first_tile + t, weights_.tile_count() - 1);
      factors_[t] = reinterpret_cast<const float2*>(args.fold_factors)[tile * 8 + lane() / 4];
    }
  }

  PACKDOT_DEVICE void multiply(const WarpStage& stage) {
    constexpr int kSlabs = kByteGroup / kSlab;
    uint32_t a[Tiles][kSlabs][2][4];
#pragma unroll
    for (int t = 0; t < Tiles; ++t) {
      const std::byte* tile = stage.tiles + t * stage.staged.bytes();
      const int group = stage.col >> Decode::group_shift(weights_);
      const FoldedReader<Id> reader(tile + stage.col / kSlab * Decode::kSlabBytes,
                                    tile + stage.staged.code_bytes + group * Decode::kGroupBytes,
                                    tile + stage.staged.supers_at(), weights_, factors_[t]);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) reader.fold(a[t][slab], slab);
    }
#pragma unroll
    for (int n = 0; n < Tokens / 8; ++n) {
      uint32_t b[kSlabs][4];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        load_matrices(b[slab], stage.x + n * 8 * Pitch + slab * kSlab);
      const float2 scales = reinterpret_cast<const float2*>(stage.scales)[4 * n + lane() % 4];
#pragma unroll
      for (int t = 0; t < Tiles; ++t) {
        // A group's sum is below 2^22, so it can start as a float's bits, and needs no conversion.
        const int32_t zero = __float_as_int(kRounder);
        int32_t c[4] = {zero, zero, zero, zero};
#pragma unroll
        for (int i = 0; i < 2 * kSlabs; ++i)
          mma_s8(c, a[t][i / 2][i % 2], b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& sum = sums_[t][n][i];
          sum = fmaf(__int_as_float(c[i]) - kRounder, i % 2 == 0 ? scales.x : scales.y, sum);
        }
      }
    }
  }

  PACKDOT_DEVICE float sum(int t, int n, int i) const {
    const float factor = i < 2 ? factors_[t].x : factors_[t].y;
    return sums_[t][n][i] * (factor == 0 ? 0 : fast_reciprocal(factor));
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }

  const TiledMatrix& weights_;
  float2 factors_[Tiles];
  float sums_[Tiles][Tokens / 8][4] = {};
};

}  // namespace packdot::cuda
