// A warp's share of the compressed pages in a decode step, for the formats of the preset `compact`:
// 4-bit codes in groups of 64, by channel for keys and by token for values. On a short cache a
// warp has a page or two, and its time is its count of instructions. So this reader knows one
// layout, which the tensor cores take nearly as it lies.
//
// A row of codes is 16 *units* of 4 codes. ldmatrix.trans gives lane 4g + t unit g of rows 2t and
// 2t + 1, and a mask then makes of that a pair of rows for one column: an operand for a sum across
// rows. So column 4 · (g + 8h) + j belongs to lane group g, in half h of the units, at place j.
#pragma once

#include "backends/cuda/kernels/nibbles.cuh"
#include "backends/cuda/kernels/softmax.cuh"
#include "backends/cuda/kernels/step.h"

namespace packdot::cuda {

template <int HeadSize>
class CompactPages {
  static constexpr int kTokens = kCodedPageTokens, kGroups = HeadSize / 64;
  static constexpr int kRowBytes = 32;
  static constexpr int kScalesAt = kRowBytes * HeadSize, kBiasAt = kScalesAt + 2 * HeadSize;

 public:
  static constexpr int kBytes = kBiasAt + 2 * HeadSize;

  /// The values of token 4u + j become row 16j + u, which is the order of their weights.
  static PACKDOT_DEVICE void request(std::byte* to, const std::byte* page, bool values) {
    const int own = 16 * lane();
    const int token = lane() / 2,
              moved = (token % 4 * 16 + token / 4) * kRowBytes + lane() % 2 * 16;
    const int first = values ? moved : own, step = values ? 4 * kRowBytes : 16 * kWarp;
#pragma unroll
    for (int i = 0; i < kScalesAt / (16 * kWarp); ++i)
      copy_async(to + first + i % 4 * step + i / 4 * kTokens * kRowBytes,
                 page + own + i * 16 * kWarp, true);
    copy_async_if(to + kScalesAt + own, page + kScalesAt + own, kScalesAt + own < kBytes);
    commit_copies();
  }

  /// Score 4j + 2h + e of lane 4g + t is that of query g with this token.
  static PACKDOT_DEVICE int token_of(int i) {
    return 4 * (lane() % 4 * 2 + i % 2 + i / 2 % 2 * 8) + i / 4;
  }

  /// A channel has one scale, so that multiplies the queries, and the codes are read as subnormals.
  /// The tensor cores' eight spare rows take what f16 drops of those products.
  static PACKDOT_DEVICE void score(const std::byte* page, const uint32_t (&q)[HeadSize / 32][4],
                                   float (&scores)[16]) {
    const auto* scales = reinterpret_cast<const uint32_t*>(page + kScalesAt) + lane() % 4;
    const auto* biases = reinterpret_cast<const uint32_t*>(page + kBiasAt) + lane() % 4;
    const float bound = bound_of_scales(page), inverse = fast_reciprocal(bound);
    const uint32_t shrink = pack_f16x2(inverse, inverse);
    float sums[8][4] = {}, of_biases[4] = {};
#pragma unroll
    for (int d = 0; d < HeadSize / 16; ++d) {
      const uint32_t* own = q[d / 2] + d % 2 * 2;
      uint32_t a[4], units[4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t scale = multiply_f16x2(scales[8 * d + 4 * i], shrink);
        a[2 * i] = multiply_f16x2(own[i], scale);
        a[2 * i + 1] = fma_f16x2(own[i], scale, a[2 * i] ^ kNegativeF16x2);
      }
      mma_f16(of_biases, {own[0], 0, own[1], 0}, biases[8 * d], biases[8 * d + 4]);
      load_units(units, page, 16 * d);
#pragma unroll
      for (int tile = 0; tile < 8; ++tile) {
        const int j = tile / 2;
        const auto codes = [&](int rows) {
          return units[2 * rows + tile % 2] >> j / 2 * 8 & 0x000F000F << j % 2 * 4;
        };
        mma_f16(sums[tile], a, codes(0), codes(1));
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float unit = bound * (i / 4 % 2 == 0 ? 0x1p24F : 0x1p20F);
      scores[i] = fmaf(sums[i / 2][i % 2] + sums[i / 2][2 + i % 2], unit, of_biases[0]);
    }
  }

  /// `shrink` is for queries 2t and 2t + 1. Codes decode to half their values, as in
  /// page_codes.cuh.
  PACKDOT_DEVICE void mix(const std::byte* page, const float (&weights)[16],
                          const float (&shrink)[2]) {
#pragma unroll
    for (int i = 0; i < HeadSize / 4; ++i) sums_[i / 4][i % 4] *= shrink[i % 2];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t low = pack_f16x2(weights[4 * j], weights[4 * j + 1]);
      const uint32_t high = pack_f16x2(weights[4 * j + 2], weights[4 * j + 3]);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        uint32_t units[4], scales[2], biases[2];
        load_units(units, page, group * kTokens + 16 * j);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          const int token = token_of(4 * j + 2 * h);
          scales[h] = cells(page + kScalesAt, token, group);
          biases[h] = multiply_f16x2(cells(page + kBiasAt, token, group), power_f16x2(-1));
        }
#pragma unroll
        for (int place = 0; place < 4; ++place) {
          const auto value = [&](int i) {
            const uint32_t word = units[i] >> place / 2 * 8;
            const uint32_t codes =
                place % 2 == 0 ? nibble_pair<0, 0, -1>(word) : nibble_pair<4, 4, -1>(word);
            return fma_f16x2(codes, scales[i / 2], biases[i / 2]);
          };
          mma_f16(sums_[4 * group + place], {value(0), value(1), value(2), value(3)}, low, high);
        }
      }
    }
  }

  /// Adds the weighted values to the warp's states, which are `pitch` floats apart.
  PACKDOT_DEVICE void add_to(float* states, int pitch, const float (&shrink)[2]) const {
#pragma unroll
    for (int n = 0; n < 4 * kGroups; ++n) {
      const int group = n / 4, i = n % 4;
      float* at =
          states + (lane() % 4 * 2 + i % 2) * pitch + 64 * group + i / 2 * 32 + lane() / 4 * 4;
      Quad sums = load_aligned<4>(at, DType::F32);
#pragma unroll
      for (int place = 0; place < 4; ++place)
        sums.v[place] = fmaf(sums_[4 * group + place][i], 2 * shrink[i % 2], sums.v[place]);
      store_aligned(at, DType::F32, sums);
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }

  /// Of 16 rows: 2r + h is half h of the units of the first eight rows, or the others.
  static PACKDOT_DEVICE void load_units(uint32_t (&units)[4], const std::byte* page,
                                        int first_row) {
    load_matrices_transposed(
        units, page + (first_row + lane() / 16 * 8 + lane() % 8) * kRowBytes + lane() / 8 % 2 * 16);
  }

  /// A power of two above every scale of the keys.
  static PACKDOT_DEVICE float bound_of_scales(const std::byte* page) {
    uint32_t exponent = 0;
    for (const uint32_t pair : reinterpret_cast<const Words<kGroups>*>(page + kScalesAt)[lane()].v)
      exponent = max(exponent, max(pair >> 10 & 31, pair >> 26 & 31));
    return __uint_as_float((__reduce_max_sync(kAllLanes, exponent) + 127 - 14) << 23);
  }

  /// The scales or biases of a token and of the fourth after it.
  static PACKDOT_DEVICE uint32_t cells(const std::byte* array, int token, int group) {
    using Cells = std::conditional_t<kGroups == 1, uint16_t, uint32_t>;
    const auto* own = reinterpret_cast<const Cells*>(array) + token;
    return pair_up(own[0], own[4], group);
  }

  float sums_[HeadSize / 16][4] = {};
};

}  // namespace packdot::cuda
