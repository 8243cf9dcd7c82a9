// The portable product, and what the ops that end in a product share.
#pragma once

#include <limits>

#include "backends/cuda/kernels/linear.h"
#include "backends/cuda/launcher.h"
#include "core/check.h"

namespace packdot::cuda {

inline void check_tokens(std::string_view op, int64_t rows) {
  constexpr int64_t kMost = int64_t{1} << 30;
  check(rows <= kMost, "{}: {} rows exceed the limit of {} on cuda", op, rows, kMost);
}

/// Beyond this, a sum of products of bytes might overflow.
inline constexpr int kMostInt8Cols = std::numeric_limits<int32_t>::max() / (127 * 128);

/// With `bytes` it runs on the integer tensor cores, and x is in Operand::Bytes for W8A8, or
/// otherwise in Operand::ByteGroups for weights that are folded.
void launch_matmul(Launcher& launcher, SchemeId id, const MatmulArgs& product, bool bytes = false);
/// The microseconds that it should take.
double estimate_matmul(const Gpu& gpu, SchemeId id, const MatmulArgs& args, bool bytes);

/// The best kernel for many tokens. The weights are F32, F16 or BF16, whose operand is the same in
/// all kernels.
void launch_product(Launcher& launcher, SchemeId id, const MatmulArgs& args);

/// Completes an epilogue with its output and the optional residual.
Epilogue adding(Epilogue epilogue, const Tensor& residual, const Tensor& y);

}  // namespace packdot::cuda
