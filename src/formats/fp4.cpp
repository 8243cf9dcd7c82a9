#include "formats/fp4.h"

#include <algorithm>
#include <array>

#include "core/check.h"
#include "core/math.h"
#include "core/names.h"
#include "formats/quantizers.h"

namespace packdot {
namespace {

template <Fp4Format kFormat>
void quantize(const float* values, float tensor_scale, std::byte* codes, std::byte* scales) {
  constexpr int kGroup = group_size(kFormat);
  std::array<float, kIndexSize> steps;
  for (int first = 0; first < kIndexSize; first += kGroup) {
    const GroupScale scale =
        group_scale(kFormat, largest_magnitude({values + first, kGroup}), tensor_scale);
    *scales++ = scale.code;
    std::fill_n(&steps[first], kGroup, scale.step);
  }
  std::array<uint8_t, kIndexSize> nibbles;
  for (int d = 0; d < kIndexSize; ++d) nibbles[d] = e2m1_code(values[d], steps[d]);
  for (int i = 0; i < kIndexBytes; ++i) {
    codes[i] = static_cast<std::byte>(nibbles[2 * i] | nibbles[2 * i + 1] << 4);
  }
}

template <class Enum>
Enum parse(std::string_view what, std::string_view name, Enum first, Enum second) {
  if (lower_case(name) == name_of(first)) return first;
  check(lower_case(name) == name_of(second), "unknown {} '{}': choose {} or {}", what, name,
        name_of(first), name_of(second));
  return second;
}

}  // namespace

void quantize_fp4(Fp4Format format, std::span<const float, kIndexSize> values, float tensor_scale,
                  std::byte* codes, std::byte* scales) {
  if (format == Fp4Format::Mxfp4) {
    quantize<Fp4Format::Mxfp4>(values.data(), 1, codes, scales);
  } else {
    quantize<Fp4Format::Nvfp4>(values.data(), tensor_scale, codes, scales);
  }
}

float nvfp4_tensor_scale(std::span<const float> values) {
  const float largest = largest_magnitude(values);
  check(std::isfinite(largest), "nvfp4 needs finite values, not {}", largest);
  const float scale = largest / (kLargestE2m1 * kLargestE4m3);
  return scale == 0 ? 1 : scale;
}

ScalesShape scales_shape(const IndexFormat& format, int64_t rows, int64_t heads) {
  const int64_t scales = scales_per_vector(format.elements);
  if (format.layout == ScaleLayout::Public) return {rows, heads * scales};
  return {heads * ceil_div(rows, kBlockTokens), kBlockTokens * scales};
}

std::string_view name_of(Fp4Format format) {
  return format == Fp4Format::Mxfp4 ? "mxfp4" : "nvfp4";
}

std::string_view name_of(ScaleLayout layout) {
  return layout == ScaleLayout::Public ? "public" : "preordered_mma";
}

Fp4Format parse_fp4_format(std::string_view name) {
  return parse("FP4 format", name, Fp4Format::Mxfp4, Fp4Format::Nvfp4);
}

ScaleLayout parse_scale_layout(std::string_view name) {
  return parse("scale layout", name, ScaleLayout::Public, ScaleLayout::Preordered);
}

}  // namespace packdot
