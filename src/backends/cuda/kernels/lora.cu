// LoraBlock on any GPU, where a block is a team of its own.
#include "backends/cuda/kernels/lora.cuh"

namespace packdot::cuda {
namespace {

class LoneBlock {
 public:
  struct Shared {};

  PACKDOT_DEVICE LoneBlock(const LoraArgs&, Shared&, float4* inbox) : inbox_(inbox) {}

  PACKDOT_DEVICE int size() const { return 1; }
  PACKDOT_DEVICE int member() const { return 0; }
  PACKDOT_DEVICE void announce() const {}
  PACKDOT_DEVICE void meet() const {}
  PACKDOT_DEVICE void put(int index, const float4& quad) const { inbox_[index] = quad; }
  PACKDOT_DEVICE void collect() const { __syncthreads(); }

 private:
  float4* inbox_;
};

}  // namespace

Kernel<LoraArgs> lora_kernel(LoraForm form) { return lora_kernel_with<LoneBlock>(form); }

}  // namespace packdot::cuda
