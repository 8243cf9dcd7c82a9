#pragma once

#include "backends/webgpu/recorder.h"
#include "backends/webgpu/repack.h"

namespace packdot::webgpu {

inline constexpr int kTileThreads = 256;

/// Dispatches a kernel that is built on shaders/tile.wgsl for one piece of some weights.
void dispatch_tiles(Recorder& recorder, Kernel kernel, int64_t tokens, const Piece& piece);

}  // namespace packdot::webgpu
