// Weights that are dense, or widened to f32 a few columns at a time, times f32 activations.
#include <cstring>

#include "backends/cpu/linear.h"
#include "backends/cpu/multiply.h"
#include "backends/cpu/widen.h"

PACKDOT_SIMD_BEGIN

namespace {

void keep_floats(const float* row, int64_t count, std::byte* records) {
  std::memcpy(records, row, count * sizeof(float));
}

constexpr InputFormat kFloatInput = {"f32", 1, sizeof(float), keep_floats};

/// Multiplies every token by the cached columns from `first` on, whose panels lie `step` apart.
template <DType kType, int kTokens, bool kStream>
HWY_INLINE void multiply_columns(const TileJob& job, int64_t first, const void* panels,
                                 int64_t step) {
  const int64_t stride = job.input_stride / sizeof(float);
  for (int64_t token = 0; token < job.tokens; token += kTokens) {
    multiply_add<kTokens, kPanels, kType, kStream>({
        .a = reinterpret_cast<const float*>(job.input) + token * stride + first,
        .a_stride = stride,
        .b = panels,
        .b_stride = kLanes,
        .b_step = step,
        .c = job.sums + token * job.sums_stride,
        .c_stride = job.sums_stride,
        .depth = std::min(kCachedCols, job.weights.cols() - first),
    });
  }
}

template <DType kType, int kTokens>
void multiply(const TileJob& job) {
  for (int64_t first = 0; first < job.weights.cols(); first += kCachedCols) {
    multiply_columns<kType, kTokens, kTokens == 1>(
        job, first, job.weights.tile(job.tile) + first * kLanes * size_of(kType),
        job.weights.panel_stride() / size_of(kType));
  }
}

template <SchemeId kId, int kTokens>
void multiply_widened(const TileJob& job) {
  constexpr int kSpan = Integer<kId>::kSpan;
  alignas(kCacheLine) float panels[kPanels][kCachedCols * kLanes];
  for (int64_t first = 0; first < job.weights.cols(); first += kCachedCols) {
    for (int64_t col = 0; col < std::min(kCachedCols, job.weights.cols() - first); col += kSpan) {
      const PackedSpan<kId> span(job.weights, job.tile, (first + col) / kSpan);
      span.prefetch(0);
      for (int panel = 0; panel < kPanels; ++panel)
        widen<kSpan>(span, panel, 0, &panels[panel][col * kLanes], kLanes);
    }
    multiply_columns<DType::F32, kTokens, false>(job, first, panels, kCachedCols * kLanes);
  }
}

template <SchemeId kId>
constexpr LinearKernel widening_kernel_of() {
  if constexpr (scheme_of(kId).offers_activations() || scheme_of(kId).code == CodeKind::E4M3) {
    return {&kFloatInput, multiply_widened<kId, 1>, multiply_widened<kId, kProductRows>,
            kProductRows, 2};
  } else {
    return {};
  }
}

template <SchemeId kId>
struct WideningKernelOf {
  static constexpr LinearKernel kValue = widening_kernel_of<kId>();
};

template <DType kType>
constexpr LinearKernel kKernel = {&kFloatInput, multiply<kType, 1>, multiply<kType, kProductRows>,
                                  kProductRows, 2};

}  // namespace

const LinearKernel& float_kernel(SchemeId scheme) {
  if (!scheme_of(scheme).dense()) return widening_kernel(scheme);
  if (scheme == SchemeId::F32) return kKernel<DType::F32>;
  return scheme == SchemeId::F16 ? kKernel<DType::F16> : kKernel<DType::BF16>;
}

const LinearKernel& widening_kernel(SchemeId scheme) {
  return kSchemeTable<WideningKernelOf>[static_cast<size_t>(scheme)];
}

PACKDOT_SIMD_END
