#include "backends/cuda/fold.h"

#include <cmath>

#include "formats/scales.h"

namespace packdot::cuda {

RowFold fold_of(const Layout& layout, const UnpackedRow& row, int64_t cols) {
  const Scheme& scheme = scheme_of(layout.scheme);
  // The kernels count a table's levels from -128.
  const auto lowest = static_cast<float>(scheme.has_table() ? -128 : level_of(scheme, 0));
  // Ternary weights leave the last code unused, which would halve their precision.
  const int last = layout.scheme == SchemeId::Int2
                       ? std::ranges::max(std::span(row.codes).first(cols))
                       : (1 << scheme.bits) - 1;
  const auto highest = static_cast<float>(level_of(scheme, last));
  float largest = 0;
  float sum = 0;
  float groups = 0;
  for (int64_t group = 0, col = 0; col < cols; ++group, ++groups, col += layout.group) {
    const int64_t super = col / kSuperGroup;
    const float scale =
        scale_value(scheme.scale, row.scales[group], f16_to_f32(row.super_scales[super]));
    const float offset = offset_value(scheme.offset, row.offsets[group],
                                      f16_to_f32(row.super_offsets[super]), scale);
    const float own =
        std::max(std::abs(lowest * scale + offset), std::abs(highest * scale + offset));
    largest = std::max(largest, own);
    sum += own;
  }
  if (sum == 0) return {0, 1};
  // Within this range, neither the factor's fixed-point form nor its inverse leaves f32's.
  const bool moderate = largest > 0x1p-100F && largest < 0x1p100F;
  return {127 / largest, moderate ? largest * groups / sum : NAN};
}

bool folds_well(std::span<const RowFold> rows) {
  // The rounding error is about 0.5% of a weight's usual size, times the spread. That is
  // about 2 in trained matrices.
  constexpr double kMostSpread = 5;
  double squares = 0;
  for (const RowFold& row : rows) squares += double{row.spread} * row.spread;
  return squares <= kMostSpread * kMostSpread * static_cast<double>(rows.size());
}

}  // namespace packdot::cuda
