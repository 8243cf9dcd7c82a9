// Programmatic dependent launch: where a product's kernel starts the next and waits for the
// previous.
#pragma once

#include "backends/cuda/kernels/ptx.cuh"
#include "backends/cuda/kernels/turn.h"

namespace packdot::cuda {

PACKDOT_DEVICE void begin_turn(Turn turn) {
  if (turn != Turn::Leads) start_next_kernel();
}

PACKDOT_DEVICE void wait_for_operands(Turn turn) {
  if (turn != Turn::Follows) wait_for_previous_kernel();
  if (turn == Turn::Leads) start_next_kernel();
}

PACKDOT_DEVICE void end_turn(Turn turn) {
  if (turn == Turn::Follows) wait_for_previous_kernel();
}

}  // namespace packdot::cuda
