// From a tile's bytes to weights in registers: the only device code that knows the schemes.
//
// No integer is converted. A small code ORed into the mantissa of a power of two is that power plus
// the code, so one logic instruction and one subtraction yield two exact bf16 levels.
#pragma once

#include <bit>

#include "backends/cuda/kernels/ptx.cuh"
#include "backends/cuda/layout.h"

namespace packdot::cuda {

/// An integer below 256, or a power of two, as bf16 in both halves of a word.
constexpr uint32_t bf16x2_of(int value) {
  const int magnitude = value < 0 ? -value : value;
  int exponent = 0;
  while (magnitude >> (exponent + 1) != 0) ++exponent;
  const uint32_t bits = (127 + exponent) << 7 | ((magnitude << 7 >> exponent) & 0x7F);
  return (value < 0 ? bits | 0x8000 : bits) * 0x10001;
}

inline constexpr uint32_t kOnes = bf16x2_of(1);
inline constexpr uint32_t kSignBits = 0x80008000;  // also -0, which leaves any product as it is

PACKDOT_DEVICE uint32_t move_bit(uint32_t word, int from, int to) {
  return from >= to ? word >> (from - to) : word << (to - from);
}

/// The signed bytes at bits 0 and 16: 128 plus the low seven bits, less 128 or 256 by the sign.
PACKDOT_DEVICE uint32_t int8_levels(uint32_t bytes) {
  constexpr uint32_t kPlus = bf16x2_of(128), kMinus = bf16x2_of(-128);
  return fma_bf16x2(mask_xor(bytes, 0x007F007F, kPlus), kOnes, mask_xor(bytes, 0x00800080, kMinus));
}

constexpr uint32_t nl_table_word(int index) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= (kNlLevels[4 * index + i] & 0xFFU) << (8 * i);
  return word;
}

/// The levels of the four lowest nibbles, a byte each. A permute indexes eight bytes, so two look
/// in the halves of the table and a third chooses between them.
PACKDOT_DEVICE uint32_t look_up_nl(uint32_t nibbles) {
  constexpr uint32_t k0 = nl_table_word(0), k1 = nl_table_word(1);
  constexpr uint32_t k2 = nl_table_word(2), k3 = nl_table_word(3);
  return __byte_perm(__byte_perm(k0, k1, nibbles), __byte_perm(k2, k3, nibbles),
                     mask_xor(nibbles >> 1, 0x4444, 0x3210));
}

/// Reads `Words` words with one instruction.
template <int Words>
PACKDOT_DEVICE void load_words(uint32_t* out, const std::byte* from) {
  if constexpr (Words == 4) {
    const uint4 v = *reinterpret_cast<const uint4*>(from);
    out[0] = v.x, out[1] = v.y, out[2] = v.z, out[3] = v.w;
  } else if constexpr (Words == 2) {
    const uint2 v = *reinterpret_cast<const uint2*>(from);
    out[0] = v.x, out[1] = v.y;
  } else {
    out[0] = *reinterpret_cast<const uint32_t*>(from);
  }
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

/// The same in bf16, a row in each half.
struct RoundedAffine {
  uint32_t scales;
  uint32_t offsets;
};

/// Pair numbers must be constants once loops are unrolled; every shift and mask then is too.
template <SchemeId Id>
class Decoder {
  static constexpr CodeKind kCode = scheme_of(Id).code;
  static constexpr ScaleKind kScale = scheme_of(Id).scale;
  static constexpr OffsetKind kOffset = scheme_of(Id).offset;
  static constexpr int kBits = scheme_of(Id).bits;
  static constexpr int kZero = scheme_of(Id).zero;
  static constexpr int kLowBits = geometry_of(scheme_of(Id)).low.width;
  static constexpr int kScaleBytes = geometry_of(scheme_of(Id)).scale_bytes;
  static constexpr int kOffsetBytes = geometry_of(scheme_of(Id)).offset_bytes;
  static constexpr int kSuperBytes = geometry_of(scheme_of(Id)).super_bytes;
  /// Codes with an offset are centred first. Uncentred, the scaled code and the offset would each
  /// be larger than the weight, and so would their rounding errors.
  static constexpr int kCentre = kOffset == OffsetKind::None ? 0 : 1 << (kBits - 1);

 public:
  static constexpr int kGranule = scheme_of(Id).granule;
  static constexpr int kSlabBytes = geometry_of(scheme_of(Id)).slab_bytes();
  static constexpr int kGroupBytes = geometry_of(scheme_of(Id)).group_bytes();
  static constexpr int kSuperGroupBytes = geometry_of(scheme_of(Id)).super_group_bytes();
  static constexpr bool kUsesF16 = operand_of(Id) == Operand::ScaledF16;

  /// A lane's share of a slab.
  struct Codes {
    uint32_t words[kBits];
  };

  static PACKDOT_DEVICE int group_shift(const TiledMatrix& matrix) {
    constexpr bool kVariable = scheme_of(Id).variable_group;
    constexpr int kFixed = std::countr_zero(unsigned{kGranule});
    return kVariable ? matrix.group_shift : kFixed;
  }

  static PACKDOT_DEVICE Codes load_codes(const std::byte* slab, int lane) {
    Codes codes;
    load_plane<kLowBits, 0>(codes, slab, lane);
    if constexpr (kBits > kLowBits) load_plane<kBits - kLowBits, kLowBits>(codes, slab, lane);
    return codes;
  }

  static PACKDOT_DEVICE Affine load_super_group(const std::byte* from, int lane) {
    Affine super;
    const Fields<kSuperBytes> fields(from, lane);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if constexpr (kSuperBytes >= 2) super.scale[row] = fields.f16(row, 0);
      if constexpr (kSuperBytes == 4) super.offset[row] = fields.f16(row, 1);
    }
    return super;
  }

  static PACKDOT_DEVICE Affine load_group(const std::byte* from, int lane, const Affine& super) {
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
      return fmaf(kCentre, group.scale[row], group.offset[row]);
    };
    return {pack_bf16x2(group.scale[0], group.scale[1]), pack_bf16x2(centred(0), centred(1))};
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
      return mask_xor(codes.words[0] << (15 - pair), kSignBits, scale ^ kSignBits);
    } else if constexpr (kScale == ScaleKind::None) {
      return levels(codes, pair);
    } else {
      const uint32_t offset = kCentre == 0 ? kSignBits : broadcast_half(group.offsets, pair % 2);
      return fma_bf16x2(levels(codes, pair), scale, offset);
    }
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
      const float level = widen_bf16(levels(codes, pair), element) + kCentre;
      return fmaf(level, group.scale[pair % 2], group.offset[pair % 2]);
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

  /// A pair's levels, less kCentre, as exact bf16.
  static PACKDOT_DEVICE uint32_t levels(const Codes& codes, int pair) {
    constexpr Plane kLow{kLowBits, 0};
    const uint32_t word = codes.words[kLow.word(pair, 0)];
    const int bit = kLow.bit(pair, 0);
    if constexpr (kCode == CodeKind::Sign) {
      return mask_xor(move_bit(word, bit, 15), kSignBits, kOnes ^ kSignBits);
    } else if constexpr (kCode == CodeKind::TableNl) {
      return int8_levels(
          __byte_perm(look_up_nl(word), look_up_nl(word >> 16), 0x400 + bit / 4 * 0x101));
    } else if constexpr (kCode == CodeKind::TableFp4) {
      // E2M1 fits the bottom of bf16's range, subnormals included; 2^127 lifts and doubles it.
      const uint32_t magnitude = move_bit(word, bit, 6) & 0x01C001C0;
      const uint32_t value = mask_xor(move_bit(word, bit + 3, 15), kSignBits, magnitude);
      return fma_bf16x2(value, 0x7F007F00, kSignBits);
    } else if constexpr (kBits == 8) {
      return int8_levels(word >> bit);
    } else {
      // A 2-bit code fits three places in the mantissa, so three pairs share one shift.
      const int place = kBits == 2 ? bit % 6 : 0;
      constexpr uint32_t kLowMask = ((1 << kLowBits) - 1) * 0x10001;
      uint32_t sum =
          mask_xor(move_bit(word, bit, place), kLowMask << place, bf16x2_of(128 >> place));
      if constexpr (kBits > kLowBits) {
        constexpr Plane kHigh{kBits - kLowBits, kLowBits};
        constexpr uint32_t kHighMask = ((1 << kBits) - 1) * 0x10001 - kLowMask;
        const uint32_t high = codes.words[kLowBits + kHigh.word(pair, 0)];
        sum = mask_xor(move_bit(high, kHigh.bit(pair, 0), kLowBits), kHighMask, sum);
      }
      return fma_bf16x2(sum, kOnes, bf16x2_of(-(128 >> place) - kZero - kCentre));
    }
  }
};

}  // namespace packdot::cuda
