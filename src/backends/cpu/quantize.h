// Activations as int8, with what the integer kernels need to know about their sums.
#pragma once

#include <bit>
#include <span>
#include <type_traits>

#include "backends/cpu/dot.h"
#include "backends/cpu/linear.h"

PACKDOT_SIMD_BEGIN

/// What comes with each part of a span.
enum class Term : uint8_t {
  Bias,        ///< Dot::bias
  Sum,         ///< the sum of its quantised values, for weights with offsets and no `zero`
  SumOfCodes,  ///< the same before scaling
};

/// Schemes that agree on this share their quantised activations.
struct Quantization {
  int span;  ///< activations that share a scale
  int part;  ///< activations that share a bias or a sum
  int zero;  ///< what the biases subtract from each code
  bool wide;
  Term term;
  bool per_row;   ///< one scale for the whole row, and W8A8's rounding
  bool for_grid;  ///< in the order of grid_column
};

template <Quantization kHow>
struct QuantizedSpan {
  static constexpr int kParts = kHow.span / kHow.part;

  typename Dot<kHow.wide>::Activation codes[kHow.span];
  float scale;
  std::conditional_t<kHow.term == Term::Sum, float,
                     std::conditional_t<kHow.term == Term::Bias, int32_t, int16_t>>
      terms[kParts];
};

/// NaN if there is one among the values, whose count is a multiple of 16.
HWY_INLINE float largest_magnitude(const float* values, int64_t count) {
  // As integers, the bits of NaN are above those of any number.
  Ints largest = hn::Zero(kI32);
  for (int64_t i = 0; i < count; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(kI32, hn::Abs(load(values + i))));
  }
  return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kI32, largest)));
}

HWY_INLINE Floats round_half_away(Floats values) {
  return hn::Trunc(values + hn::CopySign(splat(0x1.fffffep-2F), values));
}

/// An infinity or NaN ends up in the scale, and from there in every result.
template <Quantization kHow>
void quantize_row(const float* row, int64_t count, std::byte* records) {
  constexpr float kTiny = 0x1p-120F;  // its inverse times 127 is still finite
  const std::span spans(reinterpret_cast<QuantizedSpan<kHow>*>(records), count);
  // Separate passes keep the steps of one span from waiting for each other.
  const float row_largest = kHow.per_row ? largest_magnitude(row, count * kHow.span) : 0;
  for (int64_t s = 0; s < count; ++s) {
    spans[s].scale = kHow.per_row ? row_largest : largest_magnitude(row + s * kHow.span, kHow.span);
  }
  for (auto& span : spans) {
    const float largest = span.scale;
    const Floats inverse = splat(127 / std::max(largest, kTiny));
    span.scale = largest / 127;
    for (int i = 0; i < kHow.span; i += kLanes, row += kLanes) {
      Floats scaled = load(row) * inverse;
      if (kHow.per_row && largest > 0) {
        scaled = round_half_away(load(row) * splat(127) / splat(largest));
        scaled = hn::Clamp(scaled, splat(-127), splat(127));
      }
      const Narrow<typename Dot<kHow.wide>::Activation> narrow;
      hn::StoreU(hn::DemoteTo(narrow, hn::NearestInt(scaled)), narrow, span.codes + i);
    }
  }
  for (auto& span : spans) {
    if constexpr (kHow.for_grid) {
      for (int8_t* run = span.codes; run != std::end(span.codes); run += 16) {
        const auto pairs = load_unaligned<std::array<uint16_t, 8>>(run);
        PACKDOT_UNROLL
        for (int place = 0; place < 16; place += 2)
          store_unaligned(run + place, pairs[grid_column(place) / 2]);
      }
    }
    for (int part = 0; part < span.kParts; ++part) {
      const auto* codes = span.codes + part * kHow.part;
      if constexpr (kHow.term == Term::Sum) {
        span.terms[part] = span.scale * static_cast<float>(sum_of(codes, kHow.part));
      } else if constexpr (kHow.term == Term::SumOfCodes) {
        span.terms[part] = static_cast<int16_t>(sum_of(codes, kHow.part));
      } else {
        span.terms[part] = Dot<kHow.wide>::bias(codes, kHow.part, kHow.zero);
      }
    }
  }
}

template <Quantization kHow>
inline constexpr InputFormat kQuantizedInput = {kHow.per_row ? "int8 rows" : "int8", kHow.span,
                                                sizeof(QuantizedSpan<kHow>), quantize_row<kHow>};

PACKDOT_SIMD_END
