// Decodes the codes of a page in shared memory to pairs of f16, in registers.
//
// A *strip* is a lane's columns in every row of the stored matrix: a few *octets* of eight codes,
// all in one group. Decoding takes two octets and pairs code i of one with code i of the other. The
// tensor cores sum over the halves of a pair, so two octets of one row suit a sum along rows, and
// those of two rows a sum across them.
//
// Codes decode to half their values. At the top of f16's range, the whole could round to infinity.
#pragma once

#include "backends/cuda/kernels/elements.cuh"
#include "backends/cuda/kernels/halves.cuh"
#include "backends/cuda/kernels/page_source.h"

namespace packdot::cuda {

/// Bits beyond its codes may be anything.
template <int Bits>
struct Octet {
  uint32_t words[(Bits + 3) / 4];
};

/// What both halves of a pair are multiplied by, and what is added to them.
struct Factors {
  uint32_t scale;
  uint32_t bias;
};

template <int Bits, int Octets>
struct StripRow {
  Octet<Bits> octets[Octets];
  uint16_t scale;
  uint16_t bias;
};

/// Finds and loads the codes of a strip.
template <int Bits, int Octets>
class StripCodes {
 public:
  PACKDOT_DEVICE StripCodes(const std::byte* page, int offset, int row_stride)
      : first_(page + (Bits == 3 ? offset & ~3 : offset)), skew_(offset & 3), stride_(row_stride) {}

  PACKDOT_DEVICE void load(int row, Octet<Bits> (&octets)[Octets]) const {
    const std::byte* at = first_ + row * stride_;
    const auto* words = reinterpret_cast<const uint32_t*>(at);
    if constexpr (Bits == 3 && Octets == 4) {
      octets[0] = {words[0]};
      octets[1] = {permute(words[0], words[1], 0x543)};
      octets[2] = {permute(words[1], words[2], 0x432)};
      octets[3] = {words[2] >> 8};
    } else if constexpr (Bits == 3) {
#pragma unroll
      for (int i = 0; i < Octets; ++i) {
        octets[i] = {permute(words[0], words[1], 0x210 + (skew_ + 3 * i) * 0x111)};
      }
    } else if constexpr (Bits * Octets == 2) {
      octets[0] = {*reinterpret_cast<const uint16_t*>(at)};
    } else {
      const auto all = *reinterpret_cast<const Words<Bits * Octets / 4>*>(at);
#pragma unroll
      for (int i = 0; i < Octets; ++i) {
#pragma unroll
        for (int j = 0; j < (Bits + 3) / 4; ++j) {
          octets[i].words[j] = all.v[i * Bits / 4 + j] >> (i * Bits % 4 * 8);
        }
      }
    }
  }

 private:
  const std::byte* first_;
  int skew_;  ///< three-bit octets start anywhere in a word
  int stride_;
};

/// Plain 16-bit floats in rows that are `Pitch` bytes apart. They decode to their whole values.
template <int Pitch, int Octets>
class HalvesStrip {
 public:
  using Row = StripRow<16, Octets>;

  PACKDOT_DEVICE HalvesStrip(const PageReading&, const std::byte* page, int row, int col)
      : codes_(page, row * Pitch + 2 * col, Pitch) {}

  PACKDOT_DEVICE Row load(int row) const {
    Row out;
    codes_.load(row, out.octets);
    return out;
  }
  PACKDOT_DEVICE Factors factors(const Row&, const Row&) const { return {}; }
  PACKDOT_DEVICE void decode(Octet<16> a, Octet<16> b, Factors, uint32_t (&pairs)[8]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) pairs[i] = pair_up(a.words[i / 2], b.words[i / 2], i % 2);
  }

 private:
  StripCodes<16, Octets> codes_;
};

/// What the strips of coded pages share. Rows are counted from the constructor's.
template <int Bits, int Octets>
class GroupStrip {
 public:
  using Row = StripRow<Bits, Octets>;

  PACKDOT_DEVICE GroupStrip(const PageReading& reading, const std::byte* page, int row, int col)
      : group_(col >> reading.group_shift),
        codes_(page,
               row * reading.row_stride + group_ * reading.group_stride +
                   (col - (group_ << reading.group_shift)) / 8 * Bits,
               reading.row_stride),
        cell_(page + row * reading.scale_stride + 2 * group_),
        cell_stride_(reading.scale_stride) {}

 protected:
  /// An array that a page lacks is read from another, and multiplied by zero. That needs no branch.
  static PACKDOT_DEVICE uint32_t half_if(int array) { return array != 0 ? power_f16x2(-1) : 0; }
  PACKDOT_DEVICE uint16_t cell(int array, int row) const {
    return *reinterpret_cast<const uint16_t*>(cell_ + array + row * cell_stride_);
  }

  int group_;
  StripCodes<Bits, Octets> codes_;

 private:
  const std::byte* cell_;
  int cell_stride_;
};

template <int Bits, int Octets>
class AffineStrip : public GroupStrip<Bits, Octets> {
 public:
  using Row = StripRow<Bits, Octets>;

  PACKDOT_DEVICE AffineStrip(const PageReading& reading, const std::byte* page, int row, int col)
      : GroupStrip<Bits, Octets>(reading, page, row, col),
        scales_(reading.scales),
        bias_(reading.bias != 0 ? reading.bias : reading.scales),
        bias_factor_(this->half_if(reading.bias)),
        exponent_(power_f16x2(10) ^ (reading.is_signed ? 0x00800080 : 0)),
        zero_(pack_f16x2(-0.5F * reading.zero, -0.5F * reading.zero)) {}

  PACKDOT_DEVICE Row load(int row) const {
    Row out = {.scale = this->cell(scales_, row), .bias = this->cell(bias_, row)};
    this->codes_.load(row, out.octets);
    return out;
  }

  PACKDOT_DEVICE Factors factors(const Row& a, const Row& b) const {
    return {join_halves(a.scale, b.scale),
            multiply_f16x2(join_halves(a.bias, b.bias), bias_factor_)};
  }

  /// A code is left where it lies in its byte, under the exponent of 1024. One exact multiply-add
  /// then takes away that 1024, the code's shift and its zero.
  PACKDOT_DEVICE void decode(Octet<Bits> a, Octet<Bits> b, Factors factors,
                             uint32_t (&pairs)[8]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int word = i * Bits / 32, byte = i * Bits / 8 % 4, shift = i * Bits % 8;
      const uint32_t bytes =
          permute(a.words[word], b.words[word], 0x4400 + byte * 0x0101 + (byte + 1) % 4 * 0x1010);
      const uint32_t raised = mask_xor(bytes, ((1U << Bits) - 1 << shift) * 0x10001, exponent_);
      const uint32_t level =
          fma_f16x2(raised, power_f16x2(-1 - shift), subtract_f16x2(zero_, power_f16x2(9 - shift)));
      pairs[i] = fma_f16x2(level, factors.scale, factors.bias);
    }
  }

 private:
  int scales_;
  int bias_;
  uint32_t bias_factor_;
  uint32_t exponent_;
  uint32_t zero_;
};

/// Keeps the low and the high bytes of its group's table in registers, where a permute looks up
/// four codes at once.
template <int Bits, int Octets>
class TableStrip : public GroupStrip<Bits, Octets> {
  static constexpr int kWords = 1 << Bits >> 2;

 public:
  using Row = StripRow<Bits, Octets>;

  PACKDOT_DEVICE TableStrip(const PageReading& reading, const std::byte* page, int row, int col)
      : GroupStrip<Bits, Octets>(reading, page, row, col),
        scales_(reading.scales != 0 ? reading.scales : reading.tables),
        scale_factor_(this->half_if(reading.scales)) {
    const auto table = *reinterpret_cast<const Words<2 * kWords>*>(
        page + reading.tables + this->group_ * reading.table_stride);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      low_[i] = permute(table.v[2 * i], table.v[2 * i + 1], 0x6420);
      high_[i] = permute(table.v[2 * i], table.v[2 * i + 1], 0x7531);
    }
  }

  PACKDOT_DEVICE Row load(int row) const {
    Row out = {.scale = this->cell(scales_, row)};
    this->codes_.load(row, out.octets);
    return out;
  }

  PACKDOT_DEVICE Factors factors(const Row& a, const Row& b) const {
    return {
        fma_f16x2(join_halves(a.scale, b.scale), scale_factor_, scale_factor_ ^ power_f16x2(-1))};
  }

  PACKDOT_DEVICE void decode(Octet<Bits> a, Octet<Bits> b, Factors factors,
                             uint32_t (&pairs)[8]) const {
    constexpr uint32_t kLow = ((1 << Bits) - 1) * 0x01010101;
    const uint32_t first = two_in_a_byte(a), second = two_in_a_byte(b);
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const uint32_t nibbles =
          mask_xor(first >> Bits * odd, kLow, second << (4 - Bits * odd) & kLow << 4);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t low = look_up(low_, nibbles, half), high = look_up(high_, nibbles, half);
        pairs[4 * half + odd] = multiply_f16x2(permute(low, high, 0x5140), factors.scale);
        pairs[4 * half + odd + 2] = multiply_f16x2(permute(low, high, 0x7362), factors.scale);
      }
    }
  }

 private:
  /// Codes 2j and 2j + 1 at the bottom of byte j.
  static PACKDOT_DEVICE uint32_t two_in_a_byte(Octet<Bits> octet) {
    if constexpr (Bits == 4) return octet.words[0];
    const uint32_t fours = permute(octet.words[0], octet.words[0] << (16 - 4 * Bits), 0x7610);
    return permute(fours, fours << (8 - 2 * Bits), 0x7250);
  }

  static PACKDOT_DEVICE uint32_t look_up(const uint32_t (&bytes)[kWords], uint32_t nibbles,
                                         int half) {
    if constexpr (Bits < 4) {
      return permute(bytes[0], bytes[kWords - 1], nibbles >> 16 * half);
    } else {
      const uint32_t places = (nibbles & 0x77777777) >> 16 * half;
      const uint32_t choice = mask_xor(nibbles >> 1, 0x44444444, 0x32103210) >> 16 * half;
      return permute(permute(bytes[0], bytes[1], places), permute(bytes[2], bytes[3], places),
                     choice);
    }
  }

  int scales_;
  uint32_t scale_factor_;
  uint32_t low_[kWords];
  uint32_t high_[kWords];
};

/// Calls `body.operator()<Strip>()` with the strip for affine codes, which `codes` must be.
template <int Octets, class Body>
PACKDOT_DEVICE void with_affine_strip(PageCodes codes, Body body) {
  switch (codes) {
    case PageCodes::Affine2: return body.template operator()<AffineStrip<2, Octets>>();
    case PageCodes::Affine3: return body.template operator()<AffineStrip<3, Octets>>();
    case PageCodes::Affine4: return body.template operator()<AffineStrip<4, Octets>>();
    default: return body.template operator()<AffineStrip<8, Octets>>();
  }
}

/// The same for affine and table codes.
template <int Octets, class Body>
PACKDOT_DEVICE void with_coded_strip(PageCodes codes, Body body) {
  switch (codes) {
    case PageCodes::Table2: return body.template operator()<TableStrip<2, Octets>>();
    case PageCodes::Table3: return body.template operator()<TableStrip<3, Octets>>();
    case PageCodes::Table4: return body.template operator()<TableStrip<4, Octets>>();
    default: return with_affine_strip<Octets>(codes, body);
  }
}

}  // namespace packdot::cuda
