// Folds a tile's weights to int8 in registers, as backends/cuda/fold.h describes.
#pragma once

#include "backends/cuda/kernels/decode.cuh"

namespace packdot::cuda {

/// Yields, as an MMA's fragments, kByteGroup columns of a tile in shared memory.
///
/// A weight is computed in fixed point with 8 bits of fraction, two to a multiplication, and its
/// high byte is the result; signs only choose between two bytes. The four lanes that hold a row
/// take turns at its scales.
template <SchemeId Id>
class FoldedReader {
  using Decode = Decoder<Id>;
  static constexpr int kBits = scheme_of(Id).bits;
  static constexpr int kGranule = scheme_of(Id).granule;
  static constexpr int kShared = std::min(kByteGroup / kGranule, 4);
  static constexpr int kRounds = kByteGroup / kGranule / kShared;
  static constexpr bool kSigns = scheme_of(Id).code == CodeKind::Sign;
  static constexpr bool kOffsets = scheme_of(Id).offset != OffsetKind::None;
  /// The code whose weight is exact, but for the offset's rounding. Being the middle one, it keeps
  /// the effect of rounding the scale small.
  static constexpr int kCentre = scheme_of(Id).has_table() ? 128
                                 : kOffsets                ? 1 << (kBits - 1)
                                                           : scheme_of(Id).zero;
  static constexpr uint32_t kHalves = 0x10001, kBytes = 0x01010101;

  /// A row's weights are `code · scale + offset`, in each part of a word.
  struct Line {
    uint32_t scale;  ///< both wrap around
    uint32_t offset;
  };

 public:
  /// Reads a stage. `factors` are RowFold::factor of the lower row and the upper.
  PACKDOT_DEVICE FoldedReader(const std::byte* slabs, const std::byte* groups,
                              const std::byte* supers, const TiledMatrix& matrix, float2 factors) {
#pragma unroll
    for (int i = 0; i < kByteGroup / kSlab; ++i)
      codes_[i] = Decode::load_codes(slabs + i * Decode::kSlabBytes, lane(), nullptr);
    const Affine super = Decode::load_super_group(supers, lane());
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int own =
          (round * kShared + lane() % kShared) * kGranule >> Decode::group_shift(matrix);
      const Affine group = Decode::load_group(groups + own * Decode::kGroupBytes, lane(), super);
      own_[round][0] = line_of(group.scale[0], group.offset[0], factors.x);
      own_[round][1] = line_of(group.scale[1], group.offset[1], factors.y);
    }
  }

  /// The two fragments of slab `index`, in the order of Operand::Bytes.
  PACKDOT_DEVICE void fold(uint32_t (&a)[2][4], int index) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Line line;
#pragma unroll
      for (int k = 0; k < kSlab; k += 16) {
        if (k % kGranule == 0) line = shared_line((index * kSlab + k) / kGranule, row);
        a[k / 32][k / 16 % 2 * 2 + row] = folded(codes_[index], k / 4 + row, line);
      }
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }

  /// The half makes the high byte the nearest integer.
  static PACKDOT_DEVICE uint32_t offset_for(uint32_t scale, uint32_t centre) {
    return (centre + 128 - kCentre * scale) * kHalves;
  }

  static PACKDOT_DEVICE Line line_of(float scale, float offset, float factor) {
    if constexpr (kSigns) {
      const uint32_t level = __float2int_rn(scale * factor), minus = -level & 0xFF;
      return {(level & 0xFF) - minus, minus * kBytes};
    } else {
      const uint32_t fixed = __float2int_rn(scale * (256 * factor));
      if constexpr (!kOffsets) return {fixed};
      return {fixed,
              offset_for(fixed, __float2int_rn(fmaf(kCentre, scale, offset) * (256 * factor)))};
    }
  }

  PACKDOT_DEVICE Line shared_line(int granule, int row) const {
    const auto share = [&](uint32_t own) {
      return kShared == 1 ? own : __shfl_sync(kAllLanes, own, granule % kShared, 4);
    };
    const Line& own = own_[granule / kShared][row];
    const uint32_t scale = share(own.scale);
    return {scale, kOffsets || kSigns ? share(own.offset) : offset_for(scale, 0)};
  }

  /// The 16 columns from this pair on. A negative weight in a low half borrows 1/256 from the
  /// other.
  static PACKDOT_DEVICE uint32_t folded(const typename Decode::Codes& codes, int pair, Line line) {
    if constexpr (kSigns) {
      return (codes.words[0] >> Plane{1, 0}.bit(pair, 0) & kBytes) * line.scale + line.offset;
    } else {
      const auto fixed = [&](int i) {
        return Decode::integers(codes, i) * line.scale + line.offset;
      };
      return __byte_perm(fixed(pair), fixed(pair + 2), 0x7351);
    }
  }

  typename Decode::Codes codes_[kByteGroup / kSlab];
  Line own_[kRounds][2];
};

}  // namespace packdot::cuda
