#pragma once

#include <cstring>

#include "backends/cpu/strip.h"

PACKDOT_SIMD_BEGIN

/// The stacked weights of experts or heads, and their input in the kernel's form. It has a *slot*
/// for each row, and those of one expert are neighbours.
struct Factor {
  Factor(const MatrixSegment& segment, int64_t experts, int64_t slots, Workspace& workspace)
      : weights(&tiles_of(segment)),
        kernel(&default_kernel(segment.layout.scheme)),
        expert_rows(segment.rows / experts),
        stride(record_stride(*kernel->input, weights->cols())),
        input(workspace.shared<std::byte>((slots + kLargestBatch) * stride)) {}

  std::byte* record(int64_t slot) const { return input + slot * stride; }

  /// `row` has room for whole records.
  void convert(float* row, int64_t slot) const {
    const InputFormat& format = *kernel->input;
    const int64_t spans = ceil_div(weights->cols(), format.span);
    std::fill(row + weights->cols(), row + spans * format.span, 0.0F);
    format.convert(row, spans, record(slot));
  }

  /// For the batch that the last run may be padded to.
  void clear_after(int64_t slots) const { std::memset(record(slots), 0, kLargestBatch * stride); }

  StripProduct product(int64_t sums_stride) const {
    return {*weights, *kernel, input, stride, sums_stride};
  }

  const TiledWeights* weights;
  const LinearKernel* kernel;
  int64_t expert_rows;
  int64_t stride;
  std::byte* input;
};

PACKDOT_SIMD_END
