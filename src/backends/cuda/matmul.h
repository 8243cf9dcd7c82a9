// The portable product, and what the ops that end in a product share.
#pragma once

#include "backends/cuda/kernels/linear.h"
#include "backends/cuda/launcher.h"
#include "core/check.h"

namespace packdot::cuda {

inline void check_tokens(std::string_view op, int64_t rows) {
  constexpr int64_t kMost = int64_t{1} << 30;
  check(rows <= kMost, "{}: {} rows exceed the limit of {} on cuda", op, rows, kMost);
}

void launch_matmul(Launcher& launcher, SchemeId id, const MatmulArgs& args);

/// The most tokens that the runs of a grouped matmul can have.
int longest_matmul_run(const Gpu& gpu, SchemeId id);

/// The best kernel for many tokens. The weights are F32, F16 or BF16, whose operand is the same in
/// all kernels.
void launch_product(Launcher& launcher, SchemeId id, const MatmulArgs& args);

/// Completes an epilogue with its output and the optional residual.
Epilogue adding(Epilogue epilogue, const Tensor& residual, const Tensor& y);

}  // namespace packdot::cuda
