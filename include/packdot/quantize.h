#pragma once

#include <string_view>

#include "packdot/checkpoint.h"
#include "packdot/export.h"
#include "packdot/format.h"

namespace packdot {

/// A view of `source` whose matrices are converted as they are read, and whose vectors and routers
/// are F32.
///
/// `type` is a format's name or "q4_k_m" (llama.cpp's mix of Q4_K and Q6_K), in any letter case. A
/// matrix whose rows are not whole blocks of its format gets a similar one with smaller blocks,
/// with a warning. The 1-bit and ternary types and NVFP4 keep the embedding and the head wider.
///
/// Unless `options.force` is set, it refuses an architecture that it does not know, and a 1-bit or
/// ternary type for weights that were not trained for it.
PACKDOT_API Checkpoint quantize(const Checkpoint& source, std::string_view type,
                                const QuantizeOptions& options = {});

}  // namespace packdot
