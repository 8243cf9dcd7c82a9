// StepBlock in a cluster.
#include "backends/cuda/kernels/hopper/cluster_exchange.cuh"
#include "backends/cuda/kernels/step.cuh"

namespace packdot::cuda {

Kernel<StepArgs> hopper_step_kernel(int head_size, StepKind kind) {
  return step_kernel_with<ClusterExchange>(head_size, kind);
}

}  // namespace packdot::cuda
