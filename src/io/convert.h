#pragma once

#include <string_view>

#include "packdot/checkpoint.h"

namespace packdot {

/// Refuses a tensor of a type that packdot cannot read, and reads no other.
void check_readable(const Checkpoint& model);

/// Refuses a language model whose tensors `quantize` cannot tell apart.
void check_known_model(const Checkpoint& model);

/// `quantize`, for tensors that are known to be plain matrices and vectors. `calibrated` says that
/// the caller will round them itself, which changes one mix.
Checkpoint convert_tensors(const Checkpoint& source, std::string_view type,
                           const QuantizeOptions& options, bool calibrated = false);

}  // namespace packdot
