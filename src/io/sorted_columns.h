#pragma once

#include <functional>

#include "packdot/checkpoint.h"

namespace packdot {

/// Gives a tensor this `read_sorted`, and the `read` that goes with it.
CheckpointTensor with_sorted_columns(CheckpointTensor tensor, std::function<SortedMatrix()> read);

/// Of any tensor: the columns of one that is not sorted are listed in their order.
SortedMatrix read_with_columns(const CheckpointTensor& tensor);

}  // namespace packdot
