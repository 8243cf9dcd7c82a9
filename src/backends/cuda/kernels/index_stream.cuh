#pragma once

#include "backends/cuda/kernels/fp4.cuh"
#include "backends/cuda/kernels/scores.h"

namespace packdot::cuda {

/// 16 keys as the large operand of the tensor cores, for each of their steps of 16 terms.
using KeyOperand = uint32_t[kIndexSize / 16][4];

/// Brings a warp its blocks of index keys, a *slice* of 16 at a time. A slice that has been read is
/// replaced at once by that of the next block, so a whole block is always on its way.
template <Fp4Format Format>
class IndexStream {
  using Quarter = IndexQuarter<Format>;
  static constexpr int kScales = scales_per_vector(Format);
  static constexpr int kQuads = kScales / ScaleGrid::kQuad;

 public:
  static constexpr int kSlices = kBlockTokens / 16;
  static constexpr int kBytes = ScoreShape::kCodeBytes + 2 * ScoreShape::kScaleBytes;

  PACKDOT_DEVICE IndexStream(const IndexRows& keys, std::byte* shared)
      : keys_(keys), shared_(shared) {}

  /// Names the block to come by its first row, or by -1 if there is none. The one that was coming
  /// is now read.
  PACKDOT_DEVICE void begin_block(int64_t first_row) {
    coming_ = first_row >= 0;
    source_ = keys_.codes.data + first_row * kIndexBytes + 16 * lane();
    if (coming_) {
      // Either layout arrives as the public one.
      const std::byte* from = keys_.scales.quad(first_row, 0, 0) +
                              keys_.scales.within_block(lane() / kQuads, lane() % kQuads);
#pragma unroll
      for (int i = 0; i < kScales; ++i) {
        copy_word_async(scales(parity_) + (i * kWarp + lane()) * ScaleGrid::kQuad,
                        from + keys_.scales.within_block(i * kWarp / kQuads, 0));
      }
    }
    parity_ ^= 1;
  }

  PACKDOT_DEVICE void request(int slice) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      copy_async_if(codes(slice, half), source_ + (2 * slice + half) * 16 * kWarp, coming_);
    }
    commit_copies();
  }

  PACKDOT_DEVICE void read(int slice, KeyOperand& operand) const {
    wait_for_copies<kSlices - 1>();
    __syncwarp();
    const auto* own = reinterpret_cast<const typename Quarter::Scales*>(scales(parity_)) + lane();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t pairs[Quarter::kPairs];
      Quarter{*codes(slice, half), own[(2 * slice + half) * kWarp]}.decode(pairs);
#pragma unroll
      for (int i = 0; i < Quarter::kPairs; ++i) operand[i / 2][i % 2 * 2 + half] = pairs[i];
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }

  /// A lane copies just the codes that it reads.
  PACKDOT_DEVICE uint4* codes(int slice, int half) const {
    return reinterpret_cast<uint4*>(shared_) + (2 * slice + half) * kWarp + lane();
  }
  PACKDOT_DEVICE std::byte* scales(int parity) const {
    return shared_ + ScoreShape::kCodeBytes + parity * ScoreShape::kScaleBytes;
  }

  const IndexRows& keys_;
  std::byte* shared_;
  const std::byte* source_ = nullptr;
  bool coming_ = false;
  int parity_ = 0;
};

}  // namespace packdot::cuda
