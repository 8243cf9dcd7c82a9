#pragma once

#include <algorithm>

#include "backends/cuda/kernels/kernel.h"
#include "backends/cuda/layout.h"

namespace packdot::cuda {

/// RmsNorm, and all that a product does to its tokens first. A block takes vectors of `length`
/// elements, from the same place in some of the rows.
struct NormArgs {
  /// Neighbouring elements that a thread takes at a time.
  static constexpr int kRun = 16;
  static constexpr int kWarpRun = kWarp * kRun;
  static constexpr int kMostThreads = 768;
  /// A vector of up to this length stays in registers.
  static constexpr int kShort = kRun * kMostThreads;

  Rows x;
  int64_t rows;
  int64_t length;
  int64_t vectors_per_row = 1;
  Rows weight;          ///< absent: no norm
  int weight_rows = 1;  ///< which the vectors take in turn; it divides vectors_per_row
  Rows shift;           ///< makes the norm a Modulation, with `weight` as its scale
  float eps;
  int rotation;
  Rows signs;          ///< before the rotation
  Rows last_signs;     ///< after it
  bool rounds_groups;  ///< as in Activations::Int8Groups
  bool rounds_row;     ///< as in Activations::Int8Rows: all of Operand::ByteGroups' scales agree
  Operand operand;
  Rows y;
  int64_t padded_length;  ///< y is zero from `length` to here
  /// If not null, rows are divided by scales as `operand` needs, which are stored here.
  float* scales;

  bool transforms() const { return weight || rotation > 0 || rounds_groups; }
  /// Such a kernel needs half the registers.
  bool only_converts() const { return !transforms() && length <= kShort; }
  int resident_threads() const { return kMostThreads * (only_converts() ? 2 : 1); }

  /// Two warps exchange their runs for the last step of the widest rotation.
  int shared_bytes() const { return rotation > kWarpRun ? threads() * kRun * 4 : 0; }

  int threads() const {
    return static_cast<int>(
        std::min<int64_t>((length + kWarpRun - 1) / kWarpRun * kWarp, kMostThreads));
  }
};

Kernel<NormArgs> norm_kernel(const NormArgs& args);

}  // namespace packdot::cuda
