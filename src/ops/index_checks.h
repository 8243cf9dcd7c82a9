// The argument checks of the indexer's ops, for check_op.
#pragma once

#include "ops/operands.h"
#include "packdot/ops.h"

namespace packdot {

void check_operands(Operands& operands, const IndexQuantize& op);
void check_operands(Operands& operands, const IndexAppend& op);
void check_operands(Operands& operands, const ReorderScales& op);
void check_operands(Operands& operands, const BlockScores& op);
void check_operands(Operands& operands, const IndexScores& op);
void check_operands(Operands& operands, const BlockMask& op);

/// Returns the number of sequences.
int64_t check_ragged(Operands& operands, const RaggedPages& ragged, const Tensor& query_starts);
void check_offsets(Operands& operands, const Tensor& offsets, bool causal, int64_t sequences);

}  // namespace packdot
