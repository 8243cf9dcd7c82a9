// Looks up the points of a grid. The MMA deals a point's weights out to several lanes, but a lookup
// gives them to one. So the four lanes of a row look up different points, and then either trade
// what they found, a pair to a byte, or keep it, and take the activations in that order instead.
#pragma once

#include <type_traits>

#include "backends/cuda/kernels/load_words.cuh"
#include "formats/grids.h"

namespace packdot::cuda {

template <SchemeId Id>
struct alignas(16) GridTable {
  static constexpr int kWidth = scheme_of(Id).grid.width;
  static constexpr int kSize = 1 << scheme_of(Id).grid.index_bits;
  using Entry = std::conditional_t<kWidth == 8, uint32_t, uint16_t>;

  constexpr GridTable() {
    for (int i = 0; i < kSize * kWidth; ++i)
      entries[i / kWidth] |= grid_code(Id, i / kWidth, i % kWidth) << (i % kWidth * 4);
  }

  Entry entries[kSize] = {};
};

template <SchemeId Id>
__device__ const GridTable<Id> kGridTable{};

/// Null for a scheme that has no grid.
template <SchemeId Id>
PACKDOT_DEVICE const std::byte* global_grid() {
  if constexpr (scheme_of(Id).has_grid())
    return reinterpret_cast<const std::byte*>(&kGridTable<Id>);
  return nullptr;
}

/// Which columns of each 32 a lane multiplies.
enum class LaneOrder : uint8_t {
  Mma,     ///< as layout.h has it
  Points,  ///< those of its own points
};

/// What load_matrices gives for LaneOrder::Mma. Lane 4g + t gives the 32 columns of token g.
template <SchemeId Id>
PACKDOT_DEVICE void load_for_points(uint32_t (&b)[4], const std::byte* token) {
  constexpr int kWidth = scheme_of(Id).grid.width;
  const std::byte* own = token + 2 * kWidth * GridSlab{{kWidth}}.point(threadIdx.x % 4, 0);
  if constexpr (kWidth == 8) {
    load_words<4>(b, own);
  } else {
    load_words<2>(b, own);
    load_words<2>(b + 2, own + 16);
  }
}

template <SchemeId Id, LaneOrder Order>
class GridDecoder {
  static constexpr GridSlab slab() { return {scheme_of(Id).grid}; }
  static constexpr int kWidth = slab().grid.width;
  static constexpr int kIndexBits = slab().grid.index_bits;
  static constexpr int kFirstIndex = slab().index_bit(0);
  static constexpr bool kSigns = slab().grid.signs;
  using Entry = typename GridTable<Id>::Entry;

 public:
  /// A permute chooses among eight bytes. Three magnitudes fit there with both signs, raised by
  /// this. Eight fill it, and get their signs afterwards.
  static constexpr int kCentre = kWidth == 8 ? 64 : 0;

  /// Makes a word for each row and half of the slab, and leaves the signs in a fifth.
  static PACKDOT_DEVICE void look_up(uint32_t (&words)[5], const std::byte* table, int lane) {
    const uint32_t stored[5] = {words[0], words[1], words[2], words[3]};
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      if constexpr (kWidth == 8) {
        words[w] = entry(stored, w, table);
        if (kSigns) words[w] = mask_xor(move_bit(stored[0], w, 2), 0x44444444, words[w]);
        words[w] = trade(words[w], 1, lane % 2 == 0 ? 0x6240 : 0x3715);
        words[w] = trade(words[w], 2, lane % 4 < 2 ? 0x5410 : 0x3276);
      } else {
        const uint32_t two = entry(stored, 2 * w, table) + (entry(stored, 2 * w + 1, table) << 16);
        words[w] = trade(two, 1, lane % 2 == 0 ? 0x6420 : 0x3175);
      }
    }
    words[4] = stored[0];
    if constexpr (kWidth == 4 && Order == LaneOrder::Mma) {
      const uint32_t other = __shfl_xor_sync(kAllLanes, stored[0], 1);
      const uint32_t kept = 0x55555555U << lane % 2;
      words[4] =
          (stored[0] & kept) | (__funnelshift_l(other, other, lane % 2 == 0 ? 1 : 31) & ~kept);
    }
  }

  /// kCentre plus a pair's levels, in sign and magnitude at the bottom of bf16's range.
  static PACKDOT_DEVICE uint32_t extract(const uint32_t (&words)[5], int pair) {
    constexpr uint32_t kLow = levels(0), kHigh = levels(4);
    const int w = pair / 8 * 2 + pair % 2, byte = pair / 2 % 4;
    const uint32_t four = permute(in_register(kLow), kHigh, byte < 2 ? words[w] : words[w] >> 16);
    const uint32_t two = __byte_perm(four, 0, byte % 2 == 0 ? 0x4140 : 0x4342);
    const int sign = 4 * w + (Order == LaneOrder::Mma ? byte % 2 * 2 + byte / 2 : byte);
    return kWidth == 8 ? two : mask_xor(words[4] << (15 - sign), 0x80008000, two);
  }

 private:
  static constexpr uint32_t levels(int first) {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) word |= (kCentre + slab().grid.levels[first + i]) << (8 * i);
    return word;
  }

  static PACKDOT_DEVICE uint32_t entry(const uint32_t (&stored)[5], int i, const std::byte* table) {
    constexpr int kShift = sizeof(Entry) / 2;
    const int bit = kFirstIndex + i * kIndexBits, word = bit / 32;
    const uint32_t moved = bit % 32 + kIndexBits <= 32
                               ? move_bit(stored[word], bit % 32, kShift)
                               : __funnelshift_r(stored[word], stored[word + 1], bit % 32 - kShift);
    return *reinterpret_cast<const Entry*>(table + (moved & ((1 << kIndexBits) - 1) << kShift));
  }

  static PACKDOT_DEVICE uint32_t trade(uint32_t word, int apart, uint32_t selectors) {
    if constexpr (Order == LaneOrder::Points) return word;
    return permute(word, __shfl_xor_sync(kAllLanes, word, apart), selectors);
  }
};

}  // namespace packdot::cuda
