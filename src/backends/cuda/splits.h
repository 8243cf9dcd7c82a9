// Attention whose keys are divided among blocks, and the kernel that merges their results.
#pragma once

#include "backends/cuda/encoder.h"
#include "backends/cuda/kernels/attention.h"

namespace packdot::cuda {

/// For a description.
inline constexpr const char* kUnalignedCache = ", slow copies: cache rows are not 16-byte aligned";

/// With more than one split, the results go to the workspace.
AttentionArgs attention_args(Encoder& encoder, const Attention& op, int64_t tiles, int64_t splits);
void merge_splits(Encoder& encoder, const Attention& op, const AttentionArgs& args);

}  // namespace packdot::cuda
