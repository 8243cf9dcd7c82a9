// Rounds a few values at a time to the levels of a scheme, for the quantisers that search.
#pragma once

#include <algorithm>
#include <array>

#include "formats/quantizers.h"

namespace packdot::search {

// Explicit lanes fix the order of each sum, so every processor makes the same file.
inline constexpr int kLanes = 4;
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));
using IntLanes = int __attribute__((vector_size(kLanes * sizeof(int))));

inline constexpr int kLargestGroup = 32;

inline float total(Lanes v) { return (v[0] + v[1]) + (v[2] + v[3]); }

inline Lanes clamp(Lanes v, float low, float high) {
  v = v > low ? v : low + Lanes{};
  return v < high ? v : high + Lanes{};
}

struct EvenLevels {
  float lowest;
  float highest;

  explicit EvenLevels(const Scheme& scheme)
      : lowest(static_cast<float>(-scheme.zero)),
        highest(static_cast<float>((1 << scheme.bits) - 1 - scheme.zero)) {}

  Lanes levels(Lanes v) const { return round_even(clamp(v, lowest, highest)); }
  IntLanes codes(Lanes v) const { return __builtin_convertvector(levels(v) - lowest, IntLanes); }
};

/// kNlLevels. The points between them are multiples of one half, so a table finds the nearest.
struct TableLevels {
  static constexpr auto kCodes = [] {
    std::array<uint8_t, 512> codes{};
    for (int cell = 0, code = 0; cell < 512; ++cell) {
      if (code < 15 && cell - 256 >= kNlLevels[code] + kNlLevels[code + 1]) ++code;
      codes[cell] = code;
    }
    return codes;
  }();
  static constexpr auto kLevels = [] {
    std::array<float, kCodes.size()> levels{};
    std::ranges::transform(kCodes, levels.begin(), [](int code) { return kNlLevels[code]; });
    return levels;
  }();

  template <class Result>
  static Result look_up(const auto& table, Lanes v) {
    const auto cell = __builtin_convertvector(clamp(2.0F * v + 256.0F, 0, 511), IntLanes);
    return Result{table[cell[0]], table[cell[1]], table[cell[2]], table[cell[3]]};
  }
  static Lanes levels(Lanes v) { return look_up<Lanes>(kLevels, v); }
  static IntLanes codes(Lanes v) { return look_up<IntLanes>(kCodes, v); }
};

}  // namespace packdot::search
