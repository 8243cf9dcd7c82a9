#pragma once

#include "backends/cuda/kernels/hopper/resources.h"
#include "backends/cuda/kernels/ptx.cuh"

namespace packdot::cuda {

inline constexpr int kPanelCols = kPanelBytes / 2;

/// `Count` rows of 16-bit values, in the swizzled panels that wgmma reads.
template <int Count>
struct PanelRows {
  static constexpr int kPitch = kPanelBytes;
  static constexpr int kPanelStride = Count * kPitch;

  static PACKDOT_DEVICE unsigned offset(unsigned row, unsigned col) {
    return col / kPanelCols * kPanelStride + row * kPitch + (col % kPanelCols * 2 ^ row % 8 * 16);
  }

  /// Where a product starts its step of 16 columns.
  static constexpr int step_along(int step) { return step / 4 * kPanelStride + step % 4 * 32; }
};

}  // namespace packdot::cuda
