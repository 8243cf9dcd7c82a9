#pragma once

#include <cstdint>

namespace packdot::cuda {

/// A kernel's part in programmatic dependent launch. The segments of a stacked matrix do not depend
/// on each other, so their kernels can run together.
enum class Turn : uint8_t {
  Alone,
  Leads,    ///< lets the next kernel start only once the activations are there
  Follows,  ///< so need not wait until it ends
};

}  // namespace packdot::cuda
