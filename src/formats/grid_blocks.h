// The blocks of the codebook formats, in the manner of blocks.h.
#pragma once

#include "formats/blocks.h"

namespace packdot::blocks {

using wiring::bit_field, wiring::even_signs;

/// A group of 32 weights has four sets of signs and its scale in these four bytes.
void signs_and_scale(auto way, uint8_t* stored, int group, auto& f) {
  for (int i = 0; i < 4; ++i) even_signs(way, stored, 7 * i, &f.codes[32 * group + 8 * i]);
  bit_field<4>(way, stored, 28, f.scales[group]);
}

struct IQ1_S : Block<SchemeId::Grid1S, 256, 50> {
  Half d;
  Bytes<32> qs;
  Bytes<16> qh;

  void wire(auto way, Fields& f) {
    whole(way, d, f.super_scale);
    plane<8, 32>(way, qs, f.indices.data());
    for (int i = 0; i < 32; ++i) {
      bit_field<3, 8>(way, qh.data(), i / 4 * 16 + i % 4 * 3, f.indices[i]);
      // The four points of a group are shifted alike.
      if (i % 4 == 0 || way == wiring::kUnpack)
        bit_field<1, 11>(way, qh.data(), i / 4 * 16 + 15, f.indices[i]);
    }
    for (int g = 0; g < 8; ++g) bit_field<3>(way, qh.data(), 16 * g + 12, f.scales[g]);
  }
};

struct IQ1_M : Block<SchemeId::Grid1M, 256, 56> {
  Bytes<32> qs;
  Bytes<16> qh;
  Bytes<8> s;  ///< in each 16 bits, four scales and then a quarter of the f16

  void wire(auto way, Fields& f) {
    plane<8, 32>(way, qs, f.indices.data());
    plane<4, 1, 8>(way, qh, f.indices.data());
    for (int g = 0; g < 16; ++g) bit_field<3>(way, s.data(), g / 4 * 16 + g % 4 * 3, f.scales[g]);
    bit_field<4, 0>(way, s.data(), 12, f.super_scale);
    bit_field<4, 4>(way, s.data(), 28, f.super_scale);
    bit_field<4, 8>(way, s.data(), 44, f.super_scale);
    bit_field<4, 12>(way, s.data(), 60, f.super_scale);
  }
};

struct IQ2_XXS : Block<SchemeId::Grid2Xxs, 256, 66> {
  Half d;
  std::array<Bytes<8>, 8> qs;

  void wire(auto way, Fields& f) {
    whole(way, d, f.super_scale);
    for (int g = 0; g < 8; ++g) {
      bits<8>(way, qs[g].data(), 0, &f.indices[4 * g], 4);
      signs_and_scale(way, &qs[g][4], g, f);
    }
  }
};

struct IQ2_XS : Block<SchemeId::Grid2Xs, 256, 74> {
  Half d;
  Bytes<64> qs;
  Bytes<8> s;

  void wire(auto way, Fields& f) {
    whole(way, d, f.super_scale);
    for (int i = 0; i < 32; ++i) {
      bit_field<9>(way, qs.data(), 16 * i, f.indices[i]);
      even_signs(way, qs.data(), 16 * i + 9, &f.codes[8 * i]);
    }
    plane<4, 1>(way, s, f.scales.data());
  }
};

struct IQ2_S : Block<SchemeId::Grid2S, 256, 82> {
  Half d;
  Bytes<32> qs, signs;
  Bytes<8> qh, s;

  void wire(auto way, Fields& f) {
    whole(way, d, f.super_scale);
    plane<8, 32>(way, qs, f.indices.data());
    plane<2, 1, 8>(way, qh, f.indices.data());
    plane<1, 1>(way, signs, f.codes.data());
    plane<4, 1>(way, s, f.scales.data());
  }
};

struct IQ3_XXS : Block<SchemeId::Grid3Xxs, 256, 98> {
  Half d;
  Bytes<64> qs;
  std::array<Bytes<4>, 8> s;

  void wire(auto way, Fields& f) {
    whole(way, d, f.super_scale);
    plane<8, 64>(way, qs, f.indices.data());
    for (int g = 0; g < 8; ++g) signs_and_scale(way, s[g].data(), g, f);
  }
};

struct IQ3_S : Block<SchemeId::Grid3S, 256, 110> {
  Half d;
  Bytes<64> qs;
  Bytes<8> qh;
  Bytes<32> signs;
  Bytes<4> s;

  void wire(auto way, Fields& f) {
    whole(way, d, f.super_scale);
    plane<8, 64>(way, qs, f.indices.data());
    plane<1, 1, 8>(way, qh, f.indices.data());
    plane<1, 1>(way, signs, f.codes.data());
    plane<4, 1>(way, s, f.scales.data());
  }
};

}  // namespace packdot::blocks
