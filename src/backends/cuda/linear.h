#pragma once

#include "backends/cuda/gpu.h"
#include "packdot/ops.h"

namespace packdot::cuda {

/// Whether a Linear's last kernel lets the AddLora after it start on their input at once. Either
/// may be null.
bool leads_lora(const Gpu& gpu, const Linear* linear, const AddLora* lora);

}  // namespace packdot::cuda
