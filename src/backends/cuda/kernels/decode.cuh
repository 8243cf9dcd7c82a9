// From a tile's bytes to weights in registers: the only device code that knows the schemes.
//
// No integer is converted. A code in the low eight bits of a bf16 is that many times 2^-133,
// exactly, so a mask and one fused multiply-add make two weights. No scale could be large enough to
// undo all of that factor, so weights come out weight_divisor() times too small, and the epilogue
// corrects it.
#pragma once

#include <bit>

#include "backends/cuda/kernels/fp4.cuh"
#include "backends/cuda/kernels/grid.cuh"
#include "backends/cuda/kernels/ptx.cuh"
#include "backends/cuda/layout.h"

namespace packdot::cuda {

inline constexpr uint32_t kOnes = 0x3F803F80;
inline constexpr uint32_t kSignBits = 0x80008000;  // also -0, which leaves any product as it is

/// The signed bytes at bits 0 and 16: 128 plus the low seven bits, less 128 or 256 by the sign.
PACKDOT_DEVICE uint32_t int8_levels(uint32_t bytes) {
  constexpr uint32_t kPlus = 0x43004300, kMinus = kPlus | kSignBits;
  return fma_bf16x2(mask_xor(bytes, 0x007F007F, kPlus), kOnes, mask_xor(bytes, 0x00800080, kMinus));
}

/// The magnitudes of four levels. Those of the first eight codes are negative.
constexpr uint32_t nl_table_word(int index) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= (index < 2 ? -1 : 1) * kNlLevels[4 * index + i] << (8 * i);
  return word;
}

/// 128 plus the levels of two of a word's four pairs, a byte each. A permute indexes eight bytes,
/// and for a selector from 8 on yields their sign, here zero. So one of two lookups always is zero.
PACKDOT_DEVICE uint32_t look_up_nl(uint32_t word, int half) {
  constexpr uint32_t k0 = nl_table_word(0), k1 = nl_table_word(1);
  constexpr uint32_t k2 = nl_table_word(2), k3 = nl_table_word(3);
  const uint32_t codes = permute(word, 0, half == 0 ? 0x20 : 0x31);
  return in_register(0x80808080) - permute(in_register(k0), k1, codes) +
         permute(in_register(k2), k3, codes ^ 0x8888);
}

/// Bytes 0 and 2, or 1 and 3, as the halves of a word.
PACKDOT_DEVICE uint32_t spread_bytes(uint32_t word, bool odd) {
  return odd ? __byte_perm(word, 0, 0x4341) : word & 0x00FF00FF;
}

/// The same for E4M3 codes, as bf16 that are 2^120 times too small. Each byte is widened with its
/// sign, which the shift then leaves in bit 15.
PACKDOT_DEVICE uint32_t spread_e4m3(uint32_t word, bool odd) {
  return permute(word, 0, odd ? 0xB391 : 0xA280) << 4 & 0x87F087F0;
}

/// The fields of a lane's two rows.
template <int Bytes>
struct Fields {
  uint32_t words[2];

  PACKDOT_DEVICE Fields(const std::byte* fields, int lane) {
    const std::byte* own = fields + lane / 4 * 2 * Bytes;
    if constexpr (Bytes == 1) words[0] = *reinterpret_cast<const uint16_t*>(own);
    if constexpr (Bytes > 1) load_words<Bytes / 2>(words, own);
  }

  PACKDOT_DEVICE uint32_t byte(int row) const { return (words[0] >> (8 * row)) & 0xFF; }
  PACKDOT_DEVICE float f32(int row) const { return __uint_as_float(words[row]); }
  PACKDOT_DEVICE float f16(int row, int index = 0) const {
    return Bytes == 2 ? widen_f16(words[0], row) : widen_f16(words[row], index);
  }
  /// 2^15 plus the unsigned integer of `Width` bits that is number `index` in a row's field.
  template <int Width>
  PACKDOT_DEVICE float biased(int row, int index) const {
    constexpr uint32_t kTwoTo15 = 0x47000000;  // its mantissa counts ones from bit 8
    const int bit = 8 * Bytes * row + Width * index;
    return __uint_as_float(Width == 8 ? __byte_perm(words[0], kTwoTo15, 0x7404 | bit / 8 << 4)
                                      : mask_xor(move_bit(words[0], bit, 8), 0xF00, kTwoTo15));
  }
};

/// A scale and an offset for each of a lane's two rows.
struct Affine {
  float scale[2] = {1.0F, 1.0F};
  float offset[2] = {0.0F, 0.0F};
};

/// The same in bf16, a row in each half, for codes as Decoder::extract leaves them.
struct RoundedAffine {
  uint32_t scales;
  uint32_t offsets;
};

/// Pair numbers must be constants once loops are unrolled; every shift and mask then is too.
template <SchemeId Id, LaneOrder Order = LaneOrder::Mma>
class Decoder {
  static constexpr CodeKind kCode = scheme_of(Id).code;
  static constexpr ScaleKind kScale = scheme_of(Id).scale;
  static constexpr OffsetKind kOffset = scheme_of(Id).offset;
  static constexpr int kBits = scheme_of(Id).bits;
  static constexpr int kZero = scheme_of(Id).zero;
  static constexpr int kLowBits = geometry_of(scheme_of(Id)).low.width;
  static constexpr int kHighBits = geometry_of(scheme_of(Id)).high.width;
  static constexpr int kScaleBytes = geometry_of(scheme_of(Id)).scale_bytes;
  static constexpr int kOffsetBytes = geometry_of(scheme_of(Id)).offset_bytes;
  static constexpr int kSuperBytes = geometry_of(scheme_of(Id)).super_bytes;
  /// The code that an offset is computed for. Being the middle one, it keeps the effect of rounding
  /// the scale small.
  static constexpr int kCentre = [] {
    if constexpr (kCode == CodeKind::Grid) return GridDecoder<Id, Order>::kCentre;
    return kOffset != OffsetKind::None  ? 1 << (kBits - 1)
           : kCode == CodeKind::TableNl ? 128
                                        : kZero;
  }();
  /// The bit at which the upper row's codes stay, which saves their shift.
  static constexpr int kUpperPlace = kCode != CodeKind::Linear || kBits > 4 ? 0 : kLowBits;
  static constexpr float kShrink = 1.0F / weight_divisor(scheme_of(Id));
  /// What an extracted code of the lower row is multiplied by, besides its scale.
  static constexpr float kLift = kCode == CodeKind::Sign
                                     ? 1.0
                                     : kShrink * (kCode == CodeKind::E4M3       ? 0x1p120
                                                  : kCode == CodeKind::TableFp4 ? 0x1p127
                                                                                : 0x1p133);

 public:
  static constexpr int kGranule = scheme_of(Id).granule;
  static constexpr int kSlabBytes = geometry_of(scheme_of(Id)).slab_bytes();
  static constexpr int kGroupBytes = geometry_of(scheme_of(Id)).group_bytes();
  static constexpr int kSuperGroupBytes = geometry_of(scheme_of(Id)).super_group_bytes();
  static constexpr bool kUsesF16 = operand_of(Id) == Operand::ScaledF16;

  /// A lane's share of a slab.
  struct Codes {
    uint32_t words[kCode == CodeKind::Grid ? 5 : kBits];
  };

  static PACKDOT_DEVICE int group_shift(const TiledMatrix& matrix) {
    constexpr bool kVariable = scheme_of(Id).variable_group;
    constexpr int kFixed = std::countr_zero(unsigned{kGranule});
    return kVariable ? matrix.group_shift : kFixed;
  }

  /// For a grid, the four lanes of a row call it together.
  static PACKDOT_DEVICE Codes load_codes(const std::byte* slab, int lane, const std::byte* grid) {
    Codes codes = {};
    load_plane<kLowBits, 0>(codes, slab, lane);
    if constexpr (kHighBits > 0) load_plane<kHighBits, kLowBits>(codes, slab, lane);
    if constexpr (kCode == CodeKind::Grid) {
      constexpr Geometry kGeometry = geometry_of(scheme_of(Id));
      using Tail = std::conditional_t<kGeometry.tail_bytes == 1, uint8_t, uint16_t>;
      if constexpr (kGeometry.tail_bytes > 0) {
        codes.words[kLowBits + kHighBits] =
            reinterpret_cast<const Tail*>(slab + kGeometry.tails_at())[lane];
      }
      GridDecoder<Id, Order>::look_up(codes.words, grid, lane);
    }
    return codes;
  }

  static PACKDOT_DEVICE Affine load_super_group(const std::byte* from, int lane) {
    Affine super;
    const Fields<kSuperBytes> fields(from, lane);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      constexpr float kUnit = scheme_of(Id).grid.unit;
      if constexpr (kSuperBytes >= 2) super.scale[row] = fields.f16(row, 0) * kUnit;
      if constexpr (kSuperBytes == 4) super.offset[row] = fields.f16(row, 1);
    }
    return super;
  }

  static PACKDOT_DEVICE Affine load_group(const std::byte* from, int lane, const Affine& super) {
    if constexpr (kScale == ScaleKind::Odd4) return odd_scales(from, lane, super);
    Affine group;
    const Fields<kScaleBytes> scales(from, lane);
    const Fields<kOffsetBytes> offsets(from + kScaleBytes * kTileRows, lane);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float scale = group.scale[row] = scale_of(scales, row, super.scale[row]);
      float& offset = group.offset[row];
      if constexpr (kOffset == OffsetKind::F16) offset = offsets.f16(row);
      if constexpr (kOffset == OffsetKind::ZeroU8) offset = -scale * offsets.byte(row);
      if constexpr (kOffset == OffsetKind::ZeroF32) offset = -scale * offsets.f32(row);
      if constexpr (kOffset == OffsetKind::Sub4 || kOffset == OffsetKind::Sub8) {
        offset = unbias(scales.template biased<4 * kScaleBytes>(row, 1), 0, -super.offset[row]);
      }
    }
    return group;
  }

  static PACKDOT_DEVICE RoundedAffine round(const Affine& group) {
    const auto centred = [&](int row) {
      return fmaf(kCentre, group.scale[row], group.offset[row]) * kShrink;
    };
    const uint32_t scales =
        pack_bf16x2(group.scale[0] * kLift, group.scale[1] * (kLift / (1 << kUpperPlace)));
    return uncentre(scales,
                    kOffset == OffsetKind::None ? kSignBits : pack_bf16x2(centred(0), centred(1)));
  }

  /// The group of lane `from` among the four that hold the same rows.
  static PACKDOT_DEVICE RoundedAffine share(const RoundedAffine& group, int from) {
    const uint32_t scales = __shfl_sync(kAllLanes, group.scales, from, 4);
    if constexpr (kOffset == OffsetKind::None) return uncentre(scales, kSignBits);
    return {scales, __shfl_sync(kAllLanes, group.offsets, from, 4)};
  }

  /// A register of the MMA's operand: f16 if kUsesF16, otherwise bf16.
  static PACKDOT_DEVICE uint32_t operand(const Codes& codes, int pair, const RoundedAffine& group) {
    const uint32_t scale = broadcast_half(group.scales, pair % 2);
    if constexpr (kCode == CodeKind::F32) {
      return pack_f16x2(__uint_as_float(codes.words[2 * pair]),
                        __uint_as_float(codes.words[2 * pair + 1]));
    } else if constexpr (kBits == 16) {
      return codes.words[pair];
    } else if constexpr (kCode == CodeKind::Sign) {
      return mask_xor(move_bit(codes.words[0], Plane{1, 0}.bit(pair, 0), 15), kSignBits,
                      scale ^ kSignBits);
    } else if constexpr (Id == SchemeId::W8A8) {
      return int8_levels(codes.words[pair / 2] >> (pair % 2 * 8));
    } else {
      const uint32_t offset = kCentre == 0 ? kSignBits : broadcast_half(group.offsets, pair % 2);
      return fma_bf16x2(extract(codes, pair), scale, offset);
    }
  }

  /// A pair's integer codes, in the halves of a word. A table's are 128 plus their levels.
  static PACKDOT_DEVICE uint32_t integers(const Codes& codes, int pair) {
    return extract(codes, pair) >> (pair % 2 * kUpperPlace);
  }

  /// One weight of a pair, unrounded.
  static PACKDOT_DEVICE float exact(const Codes& codes, int pair, int element,
                                    const Affine& group) {
    if constexpr (kCode == CodeKind::F32) {
      return __uint_as_float(codes.words[2 * pair + element]);
    } else if constexpr (kCode == CodeKind::F16) {
      return widen_f16(codes.words[pair], element);
    } else if constexpr (kCode == CodeKind::BF16) {
      return widen_bf16(codes.words[pair], element);
    } else {
      return fmaf(level(codes, pair, element), group.scale[pair % 2], group.offset[pair % 2]);
    }
  }

 private:
  template <int Width, int FirstBit>
  static PACKDOT_DEVICE void load_plane(Codes& codes, const std::byte* slab, int lane) {
    constexpr Plane kPlane{Width, FirstBit};
    constexpr int kVector = kPlane.vector_words();
#pragma unroll
    for (int word = 0; word < Width; word += kVector) {
      load_words<kVector>(&codes.words[FirstBit + word], slab + 4 * kPlane.slab_word(lane, word));
    }
  }

  /// (value - 2^15 - bias) · factor, exactly, since the factor came from an f16.
  static PACKDOT_DEVICE float unbias(float value, int bias, float factor) {
    return fmaf(value, factor, factor * static_cast<float>(-32768 - bias));
  }

  static PACKDOT_DEVICE Affine odd_scales(const std::byte* from, int lane, const Affine& super) {
    constexpr uint32_t kOneOverTwoTo15 = 0x47000100;
    const auto both = static_cast<uint32_t>(from[lane / 4]);
    Affine group;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t biased = mask_xor(move_bit(both, 4 * row, 9), 0x1E00, kOneOverTwoTo15);
      group.scale[row] = unbias(__uint_as_float(biased), 0, super.scale[row]);
    }
    return group;
  }

  static PACKDOT_DEVICE float scale_of(const Fields<kScaleBytes>& fields, int row, float super) {
    if constexpr (kScale == ScaleKind::F16) return fields.f16(row);
    if constexpr (kScale == ScaleKind::F32) return fields.f32(row);
    if constexpr (kScale == ScaleKind::Sub4) {
      return unbias(fields.template biased<4>(row, 0), 0, super);
    }
    if constexpr (kScale == ScaleKind::Sub8) {
      return unbias(fields.template biased<8>(row, 0), 128, super);
    }
    if constexpr (kScale == ScaleKind::UE4M3) return widen_f16(fields.byte(row) << 7) * 128.0F;
    if constexpr (kScale == ScaleKind::E8M0) {
      const uint32_t exponent = fields.byte(row);
      return __uint_as_float(exponent < 2 ? 0x00200000 << exponent : (exponent - 1) << 23);
    }
    return 1.0F;
  }

  static PACKDOT_DEVICE RoundedAffine uncentre(uint32_t scales, uint32_t centres) {
    constexpr uint32_t kMinusCentres = kCentre | kCentre << (16 + kUpperPlace) | kSignBits;
    return {scales, fma_bf16x2(kMinusCentres, scales, centres)};
  }

  static PACKDOT_DEVICE float level(const Codes& codes, int pair, int element) {
    if constexpr (kCode == CodeKind::Sign) {
      return codes.words[0] >> Plane{1, 0}.bit(pair, element) & 1 ? 1.0F : -1.0F;
    } else if constexpr (Id == SchemeId::W8A8) {
      return widen_bf16(operand(codes, pair, {}), element);
    } else if constexpr (kCode == CodeKind::E4M3) {
      return widen_bf16(extract(codes, pair), element) * 0x1p120F;
    } else if constexpr (kCode == CodeKind::Grid) {
      return widen_bf16(extract(codes, pair), element) * 0x1p120F * 0x1p13F - kCentre;
    } else if constexpr (kCode == CodeKind::TableFp4) {
      return widen_bf16(extract(codes, pair), element) * 0x1p127F;
    } else {
      const int code = half_of(integers(codes, pair), element);
      return static_cast<float>(code - (kOffset == OffsetKind::None ? kCentre : 0));
    }
  }

  /// A pair's codes, at the bottom of bf16's range.
  static PACKDOT_DEVICE uint32_t extract(const Codes& codes, int pair) {
    constexpr Plane kLow{kLowBits, 0};
    constexpr uint32_t kLowMask = ((1 << kLowBits) - 1) * 0x10001;
    const uint32_t word = codes.words[kLow.word(pair, 0)];
    const int bit = kLow.bit(pair, 0);
    if constexpr (kCode == CodeKind::Grid) {
      return GridDecoder<Id, Order>::extract(codes.words, pair);
    } else if constexpr (kCode == CodeKind::E4M3) {
      return spread_e4m3(word, pair % 2);
    } else if constexpr (kCode == CodeKind::TableNl) {
      return spread_bytes(look_up_nl(word, bit / 8), pair % 2);
    } else if constexpr (kCode == CodeKind::TableFp4) {
      return spread_e2m1(word, bit);
    } else if constexpr (kBits == 8) {
      return spread_bytes(word, pair % 2);
    } else {
      const int place = pair % 2 * kUpperPlace;
      const uint32_t low = move_bit(word, bit, place) & kLowMask << place;
      if constexpr (kBits == kLowBits) {
        return low;
      } else {
        constexpr Plane kHigh{kBits - kLowBits, kLowBits};
        constexpr uint32_t kHighMask = ((1 << kBits) - 1) * 0x10001 - kLowMask;
        const uint32_t high = codes.words[kLowBits + kHigh.word(pair, 0)];
        return mask_xor(move_bit(high, kHigh.bit(pair, 0), kLowBits + place), kHighMask << place,
                        low);
      }
    }
  }
};

}  // namespace packdot::cuda
