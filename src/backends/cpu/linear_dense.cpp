// Dense weights times f32 activations.
#include <cstring>

#include "backends/cpu/linear.h"
#include "backends/cpu/multiply.h"

PACKDOT_SIMD_BEGIN

namespace {

constexpr int kBatch = kRegisters == 32 ? 8 : 6;
/// Columns of a tile that stay in the first-level cache while all tokens pass.
constexpr int64_t kCachedCols = 4096 / kTileRows;

void keep_floats(const float* row, int64_t count, std::byte* records) {
  std::memcpy(records, row, count * sizeof(float));
}

constexpr InputFormat kFloatInput = {"f32", 1, sizeof(float), keep_floats};

template <DType kType, int kTokens>
void multiply(const TileJob& job) {
  const int64_t cols = job.weights.cols();
  const int64_t stride = job.input_stride / sizeof(float);
  for (int64_t first = 0; first < cols; first += kCachedCols) {
    for (int64_t token = 0; token < job.tokens; token += kTokens) {
      multiply_add<kTokens, kPanels, kType, kTokens == 1>({
          .a = reinterpret_cast<const float*>(job.input) + token * stride + first,
          .a_stride = stride,
          .b = job.weights.tile(job.tile) + first * kLanes * size_of(kType),
          .b_stride = kLanes,
          .b_step = job.weights.panel_stride() / size_of(kType),
          .c = job.sums + token * job.sums_stride,
          .c_stride = job.sums_stride,
          .depth = std::min(kCachedCols, cols - first),
      });
    }
  }
}

template <DType kType>
constexpr LinearKernel kKernel = {&kFloatInput, multiply<kType, 1>, multiply<kType, kBatch>, kBatch,
                                  2};

}  // namespace

const LinearKernel& dense_kernel(SchemeId scheme) {
  if (scheme == SchemeId::F32) return kKernel<DType::F32>;
  return scheme == SchemeId::F16 ? kKernel<DType::F16> : kKernel<DType::BF16>;
}

PACKDOT_SIMD_END
