// Attention whose keys are divided among blocks, and the kernel that merges their results.
#pragma once

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/launcher.h"

namespace packdot::cuda {

/// For a description.
inline constexpr const char* kUnalignedCache = ", slow copies: cache rows are not 16-byte aligned";

/// With more than one split, the results go to the workspace.
AttentionArgs attention_args(Launcher& launcher, const Attention& op, int64_t tiles,
                             int64_t splits);
void merge_splits(Launcher& launcher, const Attention& op, const AttentionArgs& args);

}  // namespace packdot::cuda
