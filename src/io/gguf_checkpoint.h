#pragma once

#include "io/gguf_reader.h"
#include "packdot/checkpoint.h"

namespace packdot {

/// With the usual names for its keys, and its `.scale` tensors applied.
Checkpoint checkpoint_of(GgufFile file);

}  // namespace packdot
