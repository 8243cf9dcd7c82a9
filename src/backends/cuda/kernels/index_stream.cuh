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

  PACKDOT_DEVICE IndexStream(const IndexPool& keys, std::byte* shared)
      : keys_(keys), shared_(shared) {}

  /// Names the block to come, or none with -1. The one that was coming is now read.
  PACKDOT_DEVICE void begin_block(int block) {
    __syncwarp();  // the new scales replace those that other lanes have just read
    coming_ = block >= 0;
    const IndexRows keys = keys_[block];
    source_ = keys.codes.data + 16 * lane();
    if (coming_) {
      // Either layout arrives as the public one.
      const auto* from = reinterpret_cast<const uint32_t*>(keys.scales.quad(0, 0, 0)) + lane();
      if (keys.scales.tiled()) {
        uint32_t* to = quads() + (lane() / 4 + lane() % 4 * 32) * kQuads;
#pragma unroll
        for (int i = 0; i < kScales; ++i)
          copy_word_async(to + i % 4 * 8 * kQuads + i / 4, from + i * kWarp);
      } else {
#pragma unroll
        for (int i = 0; i < kScales; ++i)
          copy_word_async(quads() + lane() + i * kWarp, from + i * kWarp);
      }
    }
    parity_ ^= 1;
  }

  PACKDOT_DEVICE void await_scales() const {
    wait_for_copies<kSlices - 1>();
    __syncwarp();
  }

  /// For this lane's share of a block's E8M0 scales.
  PACKDOT_DEVICE bool has_moderate_scales() const {
    const uint4 own = reinterpret_cast<const uint4*>(quads())[lane()];
    const uint32_t words[] = {own.x, own.y, own.z, own.w};
    uint32_t outside = 0;
    // Of bytes spread to halves, a difference below zero shows in the top bit.
    for (const uint32_t word : words) {
      for (const uint32_t pair : {word & 0x00FF00FF, permute(word, 0, 0x4341)}) {
        outside |=
            (pair - Quarter::kLeastModerate * 0x10001) | (Quarter::kMostModerate * 0x10001 - pair);
      }
    }
    return (outside & 0x80008000) == 0;
  }

  PACKDOT_DEVICE void request(int slice) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      copy_async_if(codes(slice, half), source_ + (2 * slice + half) * 16 * kWarp, coming_);
    }
    commit_copies();
  }

  template <bool Moderate>
  PACKDOT_DEVICE void read(int slice, KeyOperand& operand) const {
    wait_for_copies<kSlices - 1>();
    const auto* own = reinterpret_cast<const typename Quarter::Scales*>(quads()) + lane();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t pairs[Quarter::kPairs];
      Quarter{*codes(slice, half), own[(2 * slice + half) * kWarp]}.template decode<Moderate>(
          pairs);
#pragma unroll
      for (int i = 0; i < Quarter::kPairs; ++i) operand[i / 2][i % 2 * 2 + half] = pairs[i];
    }
  }

 private:
  static PACKDOT_DEVICE unsigned lane() { return threadIdx.x % kWarp; }

  /// A lane copies just the codes that it reads.
  PACKDOT_DEVICE uint4* codes(int slice, int half) const {
    return reinterpret_cast<uint4*>(shared_) + (2 * slice + half) * kWarp + lane();
  }
  PACKDOT_DEVICE uint32_t* quads() const {
    return reinterpret_cast<uint32_t*>(shared_ + ScoreShape::kCodeBytes +
                                       parity_ * ScoreShape::kScaleBytes);
  }

  const IndexPool& keys_;
  std::byte* shared_;
  const std::byte* source_ = nullptr;
  bool coming_ = false;
  int parity_ = 0;
};

}  // namespace packdot::cuda
