// A unit's product at 1 and 2 bits, where decoding weights to 16 bits would take longer than
// reading them.
//
// One mask leaves four codes as the bytes of an operand of the integer tensor cores. They stay at
// their place in the byte, so that most need no shift, and the scales make up for that.
#pragma once

#include "backends/cuda/kernels/decode.cuh"
#include "backends/cuda/kernels/integer_tokens.cuh"

namespace packdot::cuda {

template <SchemeId Id>
class IntegerUnits {
  using Decode = Decoder<Id>;
  static constexpr int kBits = scheme_of(Id).bits;
  static constexpr int kGranule = scheme_of(Id).granule;
  static constexpr int kCols = RangePlan(Id, true).unit.cols;
  static constexpr int kGroupsAt = RangePlan(Id, true).unit.code_bytes;

 public:
  using Tokens = IntegerTokens<Id>;
  static constexpr SchemeId kId = Id;
  static constexpr RangePlan plan() { return {Id, true}; }
  /// The upper row's sums are this much too large.
  static constexpr float kUpperGain = 1 << kBits;

  /// Columns with no token of their own repeat the last one, and their sums are dropped.
  PACKDOT_DEVICE IntegerUnits(const MatvecArgs& args, const Tokens& tokens)
      : weights_(args.weights),
        x_(tokens.bytes(min(lane() % 8 / 2, args.tokens - 1), lane() % 2) + lane() / 8 * 16),
        terms_(tokens.terms(min(lane() % 4, args.tokens - 1))) {}

  PACKDOT_DEVICE void multiply(float (&sums)[2], const std::byte* unit, unsigned col) const {
    const std::byte* x = x_ + col;
    const GranuleTerms* terms = terms_ + col / kGranule;
    typename Decode::Codes codes[kCols / kSlab];
    load_codes(codes, unit);
#pragma unroll
    for (int start = 0; start < kCols; start += kGranule) {
      int32_t c[4] = {};
#pragma unroll
      for (int k = start; k < start + kGranule; k += kSlab) {
        uint32_t b[4];
        load_matrices(b, x + k);
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          uint32_t a[4];
#pragma unroll
          for (int i = 0; i < 4; ++i)
            a[i] = operand(codes[k / kSlab], 8 * step + i / 2 * 4 + i % 2);
          mma_u8_s8(c, a, b[2 * step], b[2 * step + 1]);
        }
      }
      const int own = start >> Decode::group_shift(weights_);
      const Affine group =
          Decode::load_group(unit + kGroupsAt + own * Decode::kGroupBytes, lane(), {});
      const auto [factor, offset] = terms[start / kGranule];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const auto of_codes = static_cast<float>(c[2 * row] + 256 * c[2 * row + 1]);
        const float of_levels = fmaf(of_codes, factor, row == 0 ? offset : offset * kUpperGain);
        sums[row] = fmaf(of_levels, group.scale[row], sums[row]);
      }
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }

  /// At 1 bit, a slab has the layout of one of ldmatrix's four matrices.
  static PACKDOT_DEVICE void load_codes(typename Decode::Codes (&codes)[kCols / kSlab],
                                        const std::byte* unit) {
    uint32_t four[4];
#pragma unroll
    for (int i = 0; i < kCols / kSlab; ++i) {
      const std::byte* slab = unit + i * Decode::kSlabBytes;
      if constexpr (kBits == 1) {
        if (i % 4 == 0) load_matrices(four, slab + 16 * lane());
        codes[i] = {four[i % 4]};
      } else {
        codes[i] = Decode::load_codes(slab, lane(), nullptr);
      }
    }
  }

  /// The codes of 16 columns of a row, from this pair on, brought into the low half of each byte.
  static PACKDOT_DEVICE uint32_t operand(const typename Decode::Codes& codes, int pair) {
    constexpr Plane kPlane{kBits, 0};
    const int bit = kPlane.bit(pair, 0);
    return codes.words[kPlane.word(pair, 0)] >> bit / 4 * 4 & ((1 << kBits) - 1) * 0x01010101U
                                                                  << bit % 4;
  }

  const TiledMatrix& weights_;
  const std::byte* x_;  ///< this lane's row for ldmatrix
  const GranuleTerms* terms_;
};

}  // namespace packdot::cuda
