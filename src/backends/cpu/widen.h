// Packed weights as f32, for the products that do not round their activations.
#pragma once

#include "backends/cpu/span.h"

PACKDOT_SIMD_BEGIN

/// Stores a vector for each of `kCols` columns of one panel, `stride` floats apart. They start at
/// column `first` of the span, which is a multiple of kCols. The rows' scales are not applied.
template <int kCols, SchemeId kId>
HWY_INLINE void widen(const PackedSpan<kId>& span, int panel, int first, float* to,
                      int64_t stride) {
  using Traits = Integer<kId>;
  constexpr bool kIsFloat = Traits::kScheme.code == CodeKind::E4M3;
  constexpr int kRun = std::min(kCols, Traits::kGroup);
  const Floats span_scale = span.scale(panel) * splat(kIsFloat ? 2 : 1);
  for (int run = 0; run < kCols; run += kRun) {
    const int group = (first + run) / Traits::kGroup;
    const Floats offset = span.stored_offset(panel, group);
    Floats scale = span_scale;
    if constexpr (PackedSpan<kId>::kFactors)
      scale = scale * hn::ConvertTo(kF32, span.sub_scale(panel, group));
    for (int quad = run; quad < run + kRun; quad += kQuad) {
      const Ints four = hn::BitCast(kI32, span.quad_of(panel, 0, (first + quad) / kQuad));
      PACKDOT_UNROLL
      for (int i = 0; i < kQuad; ++i) {
        const Ints code = hn::ShiftRightSame(four, 8 * i);
        const Ints integer = (code & hn::Set(kI32, 0xFF)) - hn::Set(kI32, Traits::kZero);
        const Floats level = kIsFloat ? half_e4m3(code) : hn::ConvertTo(kF32, integer);
        const int col = Traits::kScheme.has_grid() ? grid_column(quad + i) : quad + i;
        store(hn::MulSub(level, scale, offset), to + col * stride);
      }
    }
  }
}

PACKDOT_SIMD_END
