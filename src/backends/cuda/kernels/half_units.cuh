// A unit's product in 16 bits, for any scheme, and its tokens.
#pragma once

#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/range_matvec.h"
#include "backends/cuda/kernels/tile_reader.cuh"

namespace packdot::cuda {

/// A block's tokens in shared memory, padded with zeros to whole units.
template <SchemeId Id>
class HalfTokens {
  static constexpr int kRound = 8 * RangePlan::kWarps * kWarp;

 public:
  PACKDOT_DEVICE HalfTokens(const MatvecArgs& args, std::byte* first)
      : args_(args), first_(first), pitch_(pitch_for(args.weights.cols)) {}

  PACKDOT_DEVICE std::byte* row(int m) const { return first_ + m * pitch_; }
  PACKDOT_DEVICE std::byte* end() const { return row(args_.tokens); }

  /// As IntegerTokens::stage.
  template <class Meanwhile>
  PACKDOT_DEVICE float stage(int m, int /*warp*/, Meanwhile meanwhile) const {
    if (args_.x.type == DType::F32) return stage_floats(m, meanwhile);
    stage_halves(m, meanwhile);
    return 0.0F;
  }

 private:
  static PACKDOT_DEVICE int pitch_for(int cols) {
    constexpr RangePlan kPlan(Id, false);
    return kPlan.token_pitch(cols);
  }
  PACKDOT_DEVICE int cols() const { return args_.weights.cols; }
  PACKDOT_DEVICE int padded_cols() const { return pitch_ / 2 - 8; }

  template <class Meanwhile>
  PACKDOT_DEVICE float stage_floats(int m, Meanwhile meanwhile) const {
    constexpr int kRounds = 2;
    float squares = 0.0F;
#pragma unroll 1
    for (int first = 0; first < padded_cols(); first += kRounds * kRound) {
      const auto col = [&](int round) -> int { return first + round * kRound + 8 * threadIdx.x; };
      Floats<8> x[kRounds] = {}, weights[kRounds] = {};
#pragma unroll
      for (int round = 0; round < kRounds && col(round) < cols(); ++round) {
        x[round] = load_aligned<8>(args_.x.row(m) + 4 * col(round), DType::F32);
        if (args_.norm) weights[round] = load_aligned<8>(args_.norm + col(round), DType::F32);
      }
      meanwhile();
#pragma unroll
      for (int round = 0; round < kRounds && col(round) < padded_cols(); ++round) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          squares = fmaf(x[round].v[i], x[round].v[i], squares);
          if (args_.norm) x[round].v[i] *= weights[round].v[i];
        }
        store_aligned(row(m) + 2 * col(round), DType::BF16, x[round]);
      }
    }
    return reduce_lanes(squares, Sum());
  }

  template <class Meanwhile>
  PACKDOT_DEVICE void stage_halves(int m, Meanwhile meanwhile) const {
    constexpr int kRounds = 5;
#pragma unroll 1
    for (int first = 0; first < padded_cols(); first += kRounds * kRound) {
      const auto col = [&](int round) -> int { return first + round * kRound + 8 * threadIdx.x; };
      uint4 x[kRounds] = {};
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        if (col(round) < cols())
          x[round] = *reinterpret_cast<const uint4*>(args_.x.row(m) + 2 * col(round));
      }
      meanwhile();
#pragma unroll
      for (int round = 0; round < kRounds && col(round) < padded_cols(); ++round)
        *reinterpret_cast<uint4*>(row(m) + 2 * col(round)) = x[round];
    }
  }

  const MatvecArgs& args_;
  std::byte* first_;
  int pitch_;
};

template <SchemeId Id>
class HalfUnits {
  static constexpr int kCols = RangePlan(Id, false).unit.cols;
  static constexpr int kGroupsAt = RangePlan(Id, false).unit.code_bytes;
  static constexpr int kSupersAt = RangePlan(Id, false).unit.supers_at();

 public:
  using Tokens = HalfTokens<Id>;
  static constexpr SchemeId kId = Id;
  static constexpr RangePlan plan() { return {Id, false}; }
  static constexpr float kUpperGain = 1;

  /// Token m is column 2m of the MMA, so each of the four lanes that hold a row gets one.
  PACKDOT_DEVICE HalfUnits(const MatvecArgs& args, const Tokens& tokens)
      : weights_(args.weights),
        x_(tokens.row(min(lane() % 8 / 2, args.tokens - 1)) + lane() / 8 * 16) {}

  PACKDOT_DEVICE void multiply(float (&sums)[2], const std::byte* unit, unsigned col) const {
    TileReader<Id, kCols> tile(unit, unit + kGroupsAt, unit + kSupersAt, weights_);
    float chains[2][4] = {};
    tile.multiply(chains, x_ + 2 * col);
    sums[0] += chains[0][0] + chains[1][0];
    sums[1] += chains[0][2] + chains[1][2];
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }

  const TiledMatrix& weights_;
  const std::byte* x_;  ///< this lane's row for ldmatrix
};

}  // namespace packdot::cuda
