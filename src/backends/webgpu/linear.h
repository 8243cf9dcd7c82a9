#pragma once

#include "backends/webgpu/recorder.h"
#include "backends/webgpu/repack.h"

namespace packdot::webgpu {

inline constexpr int kTileThreads = 256;

/// Dispatches a kernel that is built on shaders/tile.wgsl for one piece of some weights.
void dispatch_tiles(Recorder& recorder, Kernel kernel, int64_t tokens, const QuadLayout& shape,
                    const Piece& piece);

/// The pairs in a run of a grouped product, where an expert has `mean` of them.
int run_length_for(const Limits& limits, int64_t mean);
/// For weights of experts, with a row of y for each pair. A row of x serves equally many pairs.
/// The bias has a row for each expert. shaders/runs.wgsl describes `runs`. Every operand fits a
/// binding.
void encode_grouped(Recorder& recorder, const Linear& op, const Tensor& runs);

}  // namespace packdot::webgpu
