// The formats whose rows are runs of blocks. Each struct lists a block's bytes in storage order,
// and `wire` ties them to the fields of its scheme. The member names are those usual for GGUF.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include "formats/scheme.h"
#include "formats/wiring.h"

namespace packdot::blocks {

using wiring::biased, wiring::bits, wiring::plane, wiring::signed_bytes, wiring::three_levels,
    wiring::trits, wiring::whole;

template <size_t kCount>
using Bytes = std::array<uint8_t, kCount>;
using Half = uint16_t;

template <SchemeId kScheme, int kElementCount, int kByteCount,
          int kGroup = scheme_of(kScheme).granule>
struct Block {
  static constexpr Layout kLayout = {kScheme, kGroup};
  static constexpr int kElements = kElementCount;
  static constexpr int kBytes = kByteCount;
  static constexpr int kPoint =
      scheme_of(kScheme).has_grid() ? scheme_of(kScheme).grid.width : kElements;

  /// A block's share of an UnpackedRow.
  struct Fields {
    Bytes<kElements> codes;
    std::array<uint16_t, kElements / kPoint> indices;
    std::array<uint32_t, kElements / kGroup> scales;
    std::array<uint32_t, kElements / kGroup> offsets;
    Half super_scale;
    Half super_offset;
  };
};

template <SchemeId kScheme>
struct Nibbles : Block<kScheme, 32, 18> {
  Half d;
  Bytes<16> qs;

  void wire(auto way, auto& f) {
    whole(way, d, f.scales[0]);
    plane<4, 16>(way, qs, f.codes.data());
  }
};
using Q4_0 = Nibbles<SchemeId::Int4>;
using IQ4_NL = Nibbles<SchemeId::Nl>;

struct Q4_1 : Block<SchemeId::Int4Min, 32, 20> {
  Half d, m;
  Bytes<16> qs;

  void wire(auto way, Fields& f) {
    whole(way, d, f.scales[0]);
    whole(way, m, f.offsets[0]);
    plane<4, 16>(way, qs, f.codes.data());
  }
};

struct Q5_0 : Block<SchemeId::Int5, 32, 22> {
  Half d;
  Bytes<4> qh;
  Bytes<16> qs;

  void wire(auto way, Fields& f) {
    whole(way, d, f.scales[0]);
    plane<4, 16>(way, qs, f.codes.data());
    plane<1, 1, 4>(way, qh, f.codes.data());
  }
};

struct Q5_1 : Block<SchemeId::Int5Min, 32, 24> {
  Half d, m;
  Bytes<4> qh;
  Bytes<16> qs;

  void wire(auto way, Fields& f) {
    whole(way, d, f.scales[0]);
    whole(way, m, f.offsets[0]);
    plane<4, 16>(way, qs, f.codes.data());
    plane<1, 1, 4>(way, qh, f.codes.data());
  }
};

struct Q8_0 : Block<SchemeId::Int8, 32, 34> {
  Half d;
  Bytes<32> qs;

  void wire(auto way, Fields& f) {
    whole(way, d, f.scales[0]);
    signed_bytes(way, qs, f.codes);
  }
};

struct Q2_K : Block<SchemeId::Int2Super, 256, 84> {
  Bytes<16> s;
  Bytes<64> qs;
  Half d, dmin;

  void wire(auto way, Fields& f) {
    whole(way, d, f.super_scale);
    whole(way, dmin, f.super_offset);
    bits<4>(way, s.data(), 0, f.scales.data(), 16);
    bits<4>(way, s.data(), 4, f.offsets.data(), 16);
    plane<2, 32>(way, qs, f.codes.data());
  }
};

struct Q3_K : Block<SchemeId::Int3Super, 256, 110> {
  Bytes<32> h;
  Bytes<64> qs;
  Bytes<8> sl;
  Bytes<4> sh;
  Half d;

  void wire(auto way, Fields& f) {
    whole(way, d, f.super_scale);
    biased(way, f.scales, 32, [&] {
      plane<4, 8>(way, sl, f.scales.data());
      plane<2, 4, 4>(way, sh, f.scales.data());
    });
    plane<2, 32>(way, qs, f.codes.data());
    plane<1, 32, 2>(way, h, f.codes.data());
  }
};

/// How Q4_K and Q5_K begin: eight scales and eight offsets of 6 bits, and their multipliers.
struct SixBitScales {
  Half d, dmin;
  Bytes<4> scales, offsets, shared;

  void wire(auto way, auto& f) {
    whole(way, d, f.super_scale);
    whole(way, dmin, f.super_offset);
    const auto eight = [&](Bytes<4>& own, int nibble, uint32_t* values) {
      bits<6>(way, own.data(), 0, values, 4);
      bits<4>(way, shared.data(), nibble, values + 4, 4);
      bits<2, 4>(way, own.data(), 6, values + 4, 4);
    };
    eight(scales, 0, f.scales.data());
    eight(offsets, 4, f.offsets.data());
  }
};

struct Q4_K : Block<SchemeId::Int4Super, 256, 144> {
  SixBitScales head;
  Bytes<128> qs;

  void wire(auto way, Fields& f) {
    head.wire(way, f);
    plane<4, 32>(way, qs, f.codes.data());
  }
};

struct Q5_K : Block<SchemeId::Int5Super, 256, 176> {
  SixBitScales head;
  Bytes<32> h;
  Bytes<128> qs;

  void wire(auto way, Fields& f) {
    head.wire(way, f);
    plane<4, 32>(way, qs, f.codes.data());
    plane<1, 32, 4>(way, h, f.codes.data());
  }
};

struct Q6_K : Block<SchemeId::Int6Super, 256, 210> {
  Bytes<128> ql;
  Bytes<64> qh;
  Bytes<16> s;
  Half d;

  void wire(auto way, Fields& f) {
    whole(way, d, f.super_scale);
    plane<8, 16>(way, s, f.scales.data());
    plane<4, 64>(way, ql, f.codes.data());
    plane<2, 32, 4>(way, qh, f.codes.data());
  }
};

struct Q8_K : Block<SchemeId::Int8F32, 256, 292> {
  uint32_t d;
  Bytes<256> qs;
  std::array<int16_t, 16> sums;

  void wire(auto way, Fields& f) {
    if (way == wiring::kPack) {
      for (size_t j = 0; j < sums.size(); ++j) {
        const uint8_t* codes = &f.codes[16 * j];
        sums[j] = static_cast<int16_t>(std::accumulate(codes, codes + 16, -128 * 16));
      }
    }
    whole(way, d, f.scales[0]);
    signed_bytes(way, qs, f.codes);
  }
};

struct IQ4_XS : Block<SchemeId::NlSuper, 256, 136> {
  Half d;
  Bytes<2> sh;
  Bytes<4> sl;
  Bytes<128> qs;

  void wire(auto way, Fields& f) {
    whole(way, d, f.super_scale);
    biased(way, f.scales, 32, [&] {
      plane<4, 1>(way, sl, f.scales.data());
      plane<2, 1, 4>(way, sh, f.scales.data());
    });
    plane<4, 16>(way, qs, f.codes.data());
  }
};

struct MXFP4 : Block<SchemeId::Fp4E8, 32, 17> {
  uint8_t e;
  Bytes<16> qs;

  void wire(auto way, Fields& f) {
    whole(way, e, f.scales[0]);
    plane<4, 16>(way, qs, f.codes.data());
  }
};

struct NVFP4 : Block<SchemeId::Fp4E4, 64, 36> {
  Bytes<4> s;
  Bytes<32> qs;

  void wire(auto way, Fields& f) {
    plane<8, 4>(way, s, f.scales.data());
    plane<4, 8>(way, qs, f.codes.data());
  }
};

/// A scale, then its group's codes in order.
template <SchemeId kScheme, int kGroup, int kByteCount>
struct InOrder : Block<kScheme, kGroup, kByteCount, kGroup> {
  static constexpr int kBits = scheme_of(kScheme).bits;
  Half d;
  Bytes<kGroup * kBits / 8> qs;

  void wire(auto way, auto& f) {
    whole(way, d, f.scales[0]);
    plane<kBits, 1>(way, qs, f.codes.data());
  }
};
using Q1_0 = InOrder<SchemeId::Sign, 128, 18>;
using Q2_0 = InOrder<SchemeId::Int2, 64, 18>;
using PQ2_0 = InOrder<SchemeId::Int2, 128, 34>;

struct TQ2_0_G128 : Block<SchemeId::Int2, 128, 34, 128> {
  Bytes<32> qs;
  Half d;

  void wire(auto way, Fields& f) {
    whole(way, d, f.scales[0]);
    three_levels(way, f.codes, [&] { plane<2, 1>(way, qs, f.codes.data()); });
  }
};

struct TQ2_0 : Block<SchemeId::Int2, 256, 66, 256> {
  Bytes<64> qs;
  Half d;

  void wire(auto way, Fields& f) {
    whole(way, d, f.scales[0]);
    plane<2, 32>(way, qs, f.codes.data());
  }
};

/// Base-3 digits: five to a byte in a long and a short run, then four to a byte.
template <int kGroup, int kByteCount>
struct Base3 : Block<SchemeId::Int2, kGroup, kByteCount, kGroup> {
  static constexpr int kLong = kGroup / 8;
  static constexpr int kShort = kGroup / 16;
  Bytes<kLong + kShort> qs;
  Bytes<kGroup / 64> qh;
  Half d;

  void wire(auto way, auto& f) {
    whole(way, d, f.scales[0]);
    three_levels(way, f.codes, [&] {
      trits<kLong, 5>(way, &qs[0], &f.codes[0]);
      trits<kShort, 5>(way, &qs[kLong], &f.codes[5 * kLong]);
      trits<kGroup / 64, 4>(way, &qh[0], &f.codes[5 * (kLong + kShort)]);
    });
  }
};
using TQ1_0 = Base3<256, 54>;
using PTQ1_0 = Base3<128, 28>;

}  // namespace packdot::blocks
