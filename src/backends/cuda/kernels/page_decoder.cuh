// Decodes a page to f16 in shared memory, once for the many queries of a block.
#pragma once

#include "backends/cuda/kernels/low_rank.cuh"
#include "backends/cuda/kernels/page_codes.cuh"
#include "backends/cuda/kernels/page_values.cuh"

namespace packdot::cuda {

/// `Places::offset(token, channel)` says where an element goes; eight tokens on, it is
/// 8 · `Places::kPitch` bytes further. `Warps` share the work on `Tokens` of the page.
template <int HeadSize, class Places, int Warps = 1, int Tokens = kCodedPageTokens>
class PageDecoder {
  static constexpr int kTokens = Tokens;
  static constexpr int kThreads = Warps * kWarp;

 public:
  PACKDOT_DEVICE explicit PageDecoder(std::byte* to, int first_token = 0)
      : to_(to), first_token_(first_token) {}

  /// The tokens from `count` on become zeros.
  PACKDOT_DEVICE void copy_halves(const std::byte* staged, int count = kTokens) const {
#pragma unroll 4
    for (int i = thread(); i < kTokens * HeadSize / 8; i += kThreads) {
      *at<uint4>(8 * i / HeadSize, 8 * i % HeadSize) =
          8 * i / HeadSize < count ? reinterpret_cast<const uint4*>(staged)[i] : uint4{};
    }
  }

  /// `staged` is a copy of the page in shared memory, unless its codes are Other.
  PACKDOT_DEVICE void fill(const PageSide& side, const std::byte* page,
                           const std::byte* staged) const {
    side.reading.is_coded() ? fill_coded(side.reading, staged) : fill_uncoded(side, page, staged);
  }

  PACKDOT_DEVICE void fill_coded(const PageReading& reading, const std::byte* staged) const {
    if (reading.per_channel) {
      with_affine_strip<4>(reading.codes,
                           [&]<class Strip>() { transpose<Strip>(reading, staged); });
    } else {
      with_coded_strip<4>(reading.codes, [&]<class Strip>() { decode<Strip>(reading, staged); });
    }
  }

  PACKDOT_DEVICE void fill_uncoded(const PageSide& side, const std::byte* page,
                                   const std::byte* staged) const {
    const PageReading& reading = side.reading;
    if (reading.codes == PageCodes::Halves) {
      copy_halves(staged + first_token_ * 2 * HeadSize);
    } else if (kTokens == kCodedPageTokens && reading.codes == PageCodes::LowRank) {
      LowRankPage(side.layout, staged).expand<Places, Warps>(to_);
    } else {
      const PageValues values({side.layout, page});
#pragma unroll 1
      for (int i = thread(); i < kTokens * HeadSize; i += kThreads) {
        const int token = i / HeadSize, channel = i % HeadSize;
        *at<uint16_t>(token, channel) =
            pack_finite_f16x2(values.at(first_token_ + token, channel), 0.0F);
      }
    }
  }

 private:
  static PACKDOT_DEVICE unsigned thread() { return threadIdx.x % kThreads; }

  template <class T>
  PACKDOT_DEVICE T* at(unsigned token, unsigned channel) const {
    return reinterpret_cast<T*>(to_ + Places::offset(token, channel));
  }

  /// Doubles decoded values, and saturates them.
  static PACKDOT_DEVICE uint32_t restore(uint32_t pair) {
    constexpr uint32_t kHalfOfLargest = 0x77FF77FF;
    pair = clamp_f16x2(pair, kHalfOfLargest);
    return add_f16x2(pair, pair);
  }

  /// Turbo3's transform of a group of 32, whose element 16n + 8h + i is half h of pair 8n + i.
  static PACKDOT_DEVICE void rotate(uint32_t (&pairs)[2][8]) {
    constexpr uint32_t kInverseRoot = 0x31A831A8, kPlusMinus = 0xBC003C00;
    const auto pair = [&](int i) -> uint32_t& { return pairs[i / 8][i % 8]; };
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint32_t scaled = multiply_f16x2(pair(i), kInverseRoot);
      pair(i) = fma_f16x2(broadcast_half(scaled, 1), kPlusMinus, broadcast_half(scaled, 0));
    }
#pragma unroll
    for (int half = 1; half < 16; half *= 2) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if ((i & half) != 0) continue;
        const uint32_t low = pair(i), high = pair(i + half);
        pair(i) = add_f16x2(low, high), pair(i + half) = subtract_f16x2(low, high);
      }
    }
  }

  /// A lane takes 32 channels of a token at a time.
  template <class Strip>
  PACKDOT_DEVICE void decode(const PageReading& reading, const std::byte* page) const {
    constexpr int kAbreast = std::min(kThreads, kTokens);
#pragma unroll 1
    for (int col = thread() / kAbreast * 32; col < HeadSize; col += kThreads / kAbreast * 32) {
      const Strip strip(reading, page, first_token_, col);
#pragma unroll 1
      for (int token = thread() % kAbreast; token < kTokens; token += kAbreast) {
        const typename Strip::Row row = strip.load(token);
        uint32_t pairs[2][8];
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          strip.decode(row.octets[2 * n], row.octets[2 * n + 1], strip.factors(row, row), pairs[n]);
        }
        if (reading.rotated != 0) rotate(pairs);
#pragma unroll
        for (int octet = 0; octet < 4; ++octet) {
          const auto word = [&](int i) {
            return restore(
                pair_up(pairs[octet / 2][2 * i], pairs[octet / 2][2 * i + 1], octet % 2));
          };
          *at<uint4>(token, col + 8 * octet) = {word(0), word(1), word(2), word(3)};
        }
      }
    }
  }

  /// A lane takes 32 tokens of two channels at a time.
  template <class Strip>
  PACKDOT_DEVICE void transpose(const PageReading& reading, const std::byte* page) const {
    constexpr int kParts = std::min(Warps, kTokens / 32), kAbreast = kThreads / kParts;
#pragma unroll 1
    for (int first = thread() / kAbreast * 32; first < kTokens; first += 32 * kParts) {
      const Strip strip(reading, page, 0, first_token_ + first);
#pragma unroll 1
      for (int channel = thread() % kAbreast * 2; channel < HeadSize; channel += 2 * kAbreast) {
        const typename Strip::Row a = strip.load(channel), b = strip.load(channel + 1);
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          uint32_t pairs[8];
          strip.decode(a.octets[n], b.octets[n], strip.factors(a, b), pairs);
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            at<uint32_t>(i, channel)[(first + 8 * n) * Places::kPitch / 4] = restore(pairs[i]);
          }
        }
      }
    }
  }

  std::byte* to_;
  int first_token_;
};

}  // namespace packdot::cuda
