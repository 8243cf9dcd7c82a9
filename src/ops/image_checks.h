// The operand checks of what the image models add to the ops.
#pragma once

#include "ops/operands.h"
#include "packdot/ops.h"

namespace packdot {

void check_rotation(Operands& operands, std::string_view name, const Tensor& rotated, int rotation,
                    const Tensor& signs);
/// The modulation, the rotation and the kind of activations.
void check_prologue(Operands& operands, const Linear& op);

void check_operands(Operands& operands, const WeightedSum& op);
void check_operands(Operands& operands, const GroupNormFactors& op);
void check_operands(Operands& operands, const Convolution& op);
void check_operands(Operands& operands, const WideAttention& op);

}  // namespace packdot
