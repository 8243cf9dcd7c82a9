// The argument checks of the ops that read and write a residual, for check_op.
#pragma once

#include "ops/operands.h"

namespace packdot {

void check_operands(Operands& operands, const NormAdd& op);
void check_operands(Operands& operands, const MixStreams& op);
void check_operands(Operands& operands, const AddToStreams& op);
void check_operands(Operands& operands, const MatchStreams& op);

}  // namespace packdot
