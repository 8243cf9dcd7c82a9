#pragma once

#include "packdot/device.h"

namespace packdot::flux {

/// Whether the device rounds the operands of a product to 16 bits. Activations on their way to one
/// then gain nothing from f32.
inline bool multiplies_halves(const Device& device) {
  const float one = 1;
  return device.load(quantize({&one, 1}, 1, 1, Format::BF16)).preferred_input() == DType::BF16;
}

}  // namespace packdot::flux
