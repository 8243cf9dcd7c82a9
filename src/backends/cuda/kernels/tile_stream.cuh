// One warp's product of a tile with up to eight tokens in shared memory. It streams the tile
// through a ring of its own, so it waits for no other warp.
#pragma once

#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/kernels/tile_reader.cuh"

namespace packdot::cuda {

template <SchemeId Id>
class TileStream {
  static constexpr int kStages = StreamPlan::kStages;
  static constexpr int kGroupsAt = StreamPlan(scheme_of(Id)).part.code_bytes;
  static constexpr int kSupersAt = StreamPlan(scheme_of(Id)).part.supers_at();
  static constexpr int kPartBytes = StreamPlan(scheme_of(Id)).part.bytes();

 public:
  static constexpr int kCols = StreamPlan(scheme_of(Id)).part.cols;
  static constexpr int kRingBytes = StreamPlan(scheme_of(Id)).ring_bytes();

  /// Takes part `first` and every `step`-th after it, or none if `tile` is null. It starts kStages
  /// groups of copies.
  PACKDOT_DEVICE TileStream(const TiledMatrix& weights, const std::byte* tile, std::byte* ring,
                            int first = 0, int step = 1)
      : weights_(weights),
        tile_(tile),
        ring_(ring),
        first_(first * kCols),
        end_(tile ? weights.cols : 0),
        step_(step * kCols) {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) request(first_ + stage * step_, stage);
  }

  /// Lane 8i + r gives token r, which is padded with zeros to whole parts. The sums are a fragment
  /// of the MMA.
  PACKDOT_DEVICE void multiply(float (&sums)[4], const std::byte* token) const {
    float chains[2][4] = {};
#pragma unroll 1
    for (int col = first_, stage = 0; col < end_; col += step_, stage = (stage + 1) % kStages) {
      wait_for_copies<kStages - 1>();
      __syncwarp();
      const std::byte* part = ring_ + stage * kPartBytes;
      const std::byte* x = token + 2 * col + lane() / 8 * 16;
      TileReader<Id, kCols> tile(part, part + kGroupsAt, part + kSupersAt, weights_);
      tile.multiply(chains, x);
      __syncwarp();
      request(col + kStages * step_, stage);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = chains[0][i] + chains[1][i];
  }

  /// A `team` of threads starts to copy a token, as `multiply` takes it.
  static PACKDOT_DEVICE void request_token(std::byte* to, const std::byte* from, int cols,
                                           int member, int team) {
#pragma unroll 1
    for (int col = 8 * member; col < (cols + kCols - 1) / kCols * kCols; col += 8 * team) {
      copy_async(to + 2 * col, from + 2 * col, col < cols);
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }

  PACKDOT_DEVICE void request(int col, int stage) const {
    if (col < end_) {
      request_tile<Id, kCols, kWarp>(ring_ + stage * kPartBytes, weights_, tile_, col, lane());
    }
    commit_copies();
  }

  const TiledMatrix& weights_;
  const std::byte* tile_;
  std::byte* ring_;
  int first_;
  int end_;
  int step_;
};

}  // namespace packdot::cuda
