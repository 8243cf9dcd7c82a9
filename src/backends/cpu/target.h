#pragma once

#include <string>

#include "backends/cpu/team.h"
#include "packdot/ops.h"

namespace packdot::cpu {

/// The kernels, compiled for one instruction set.
struct Target {
  int lanes;  ///< of 32 bits in a vector
  /// Takes from the workspace what `run` will.
  void (*reserve)(const Op& op, Workspace& workspace);
  std::string (*describe)(const Op& op);
  Team::Kernel run;
};

// clang-format off
namespace portable { extern const Target kTarget; }
namespace avx2 { extern const Target kTarget; }
namespace avx512 { extern const Target kTarget; }
namespace neon { extern const Target kTarget; }
namespace i8mm { extern const Target kTarget; }
// clang-format on

}  // namespace packdot::cpu
