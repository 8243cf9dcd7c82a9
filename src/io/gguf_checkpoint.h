#pragma once

#include "io/gguf_reader.h"
#include "packdot/checkpoint.h"

namespace packdot {

/// With the usual names for its keys, and its `.scale` tensors applied.
Checkpoint checkpoint_of(GgufFile file);

/// The size of the file that Checkpoint::save would write. It reads no tensor.
uint64_t gguf_bytes(const Checkpoint& checkpoint);

}  // namespace packdot
