#include "formats/tensor_scale.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "core/parallel.h"
#include "formats/fp4.h"
#include "formats/quantizers.h"

namespace packdot {
namespace {

/// E2M1's 6 times the largest E4M3 scale that ggml's rule rounds faithfully.
constexpr float kLargestNvfp4Weight = 6 * 240;

/// Of the first `rows`. NaN counts as largest.
float largest_weight(const PackedMatrix& matrix, int64_t rows, int threads) {
  const RowSource source({matrix});
  std::vector<float> largest(rows);
  parallel_for(rows, rows_in_run(matrix.cols), threads, [&](int64_t row, int64_t end) {
    UnpackedRow unpacked(source.layout(), matrix.cols);
    std::vector<float> values(matrix.cols);
    for (; row < end; ++row) {
      source.unpack(row, unpacked);
      decode_row(source.layout(), unpacked, values);
      largest[row] = largest_magnitude(values);
    }
  });
  return largest_magnitude(largest);
}

/// If a matrix's largest weight is below this, the scheme's f16 numbers keep too few bits.
float least_safe_weight(SchemeId id) {
  const Scheme& scheme = scheme_of(id);
  if (scheme.code == CodeKind::F16) return 0x1p-17F;
  if (scheme.scale != ScaleKind::F16 && !scheme.has_supers()) return 0;
  const int levels = scheme.code == CodeKind::TableNl ? 128 : 1 << (scheme.bits - 1);
  // Sub-scales make up for much of the rounding of the f16 above them.
  const float least_scale = scheme.has_supers()
                                ? 0x1p-22F * static_cast<float>(std::abs(extreme_sub_scale(id)))
                                : 0x1p-20F;
  return least_scale * static_cast<float>(levels);
}

/// The least power of two that brings `largest` down to `top`.
float scale_for(float largest, float top) {
  if (largest == 0 || !std::isfinite(largest)) return 1;
  return std::max(FLT_MIN,
                  static_cast<float>(std::exp2(std::ceil(std::log2(double{largest} / top)))));
}

}  // namespace

float tensor_scale(const PackedMatrix& source, Format format, int threads) {
  if (format == Format::NVFP4) {
    return scale_for(largest_weight(source, source.rows, threads), kLargestNvfp4Weight);
  }
  if (is_plain_fp8(format))
    return scale_for(largest_weight(source, source.rows, threads), kLargestE4m3);
  const PackedMatrix like = new_matrix(format, source.rows, source.cols, QuantizeOptions().group);
  const float least = least_safe_weight(codec_of(format).storage.layout(like).scheme);
  // The first row nearly always settles it.
  if (largest_weight(source, std::min<int64_t>(source.rows, 1), threads) >= least) return 1;
  const float largest = largest_weight(source, source.rows, threads);
  return largest < least ? scale_for(largest, 1) : 1;
}

}  // namespace packdot
