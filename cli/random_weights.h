#pragma once

#include "packdot/checkpoint.h"

namespace packdot::cli {

/// Values that depend on the tensor's name and shape alone. A vector is F32, from 0.5 to 1.5.
PackedMatrix random_tensor(const CheckpointTensor& tensor, Format format, int threads);

}  // namespace packdot::cli
