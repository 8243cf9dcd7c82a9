// Where a tensor of transformers differs from its GGUF form. All convert as the tensor is read.
#pragma once

#include "families/row_runs.h"
#include "packdot/checkpoint.h"

namespace packdot {

/// Takes runs along the first axis.
CheckpointTensor with_rows(CheckpointTensor tensor, const RowRuns& runs);

/// Likewise along the second.
CheckpointTensor with_cols(CheckpointTensor tensor, const RowRuns& runs);

/// Takes the same runs from each of the `count` matrices that it stacks, as [count, rows, cols].
CheckpointTensor with_rows_of_each(CheckpointTensor tensor, int64_t count, const RowRuns& runs);

/// Transposes each matrix of a stack. Packed ones become F32.
CheckpointTensor transposed_stack(CheckpointTensor tensor);

/// The module that may hold this matrix together with its neighbour in the table, or else nothing.
std::string pair_module_of(const TensorSpec& entry);

/// `tensor` is the weight or the bias of `entry`. With `centred_norms`, most norms multiply by one
/// plus their weights.
CheckpointTensor in_gguf_form(CheckpointTensor tensor, const TensorSpec& entry,
                              const ModelSpec& spec, bool centred_norms);

}  // namespace packdot
