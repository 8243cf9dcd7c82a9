// The operand checks of a mixture of experts.
#pragma once

#include "ops/operands.h"
#include "packdot/ops.h"

namespace packdot {

void check_operands(Operands& operands, const Route& op);
void check_operands(Operands& operands, const Experts& op);
void check_operands(Operands& operands, const HeadLinear& op);

}  // namespace packdot
