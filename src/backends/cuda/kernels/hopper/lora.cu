// LoraBlock in a cluster.
#include "backends/cuda/kernels/hopper/ptx.cuh"
#include "backends/cuda/kernels/lora.cuh"

namespace packdot::cuda {
namespace {

/// Its size is a power of two.
class LoraCluster {
 public:
  struct Shared {
    Barrier delivered;
  };

  PACKDOT_DEVICE LoraCluster(const LoraArgs& args, Shared& shared, float4* inbox)
      : args_(args),
        delivered_(*in_register(&shared.delivered)),
        own_(in_register(inbox + member() * args.quads())) {
    // Another warp than the one that finds the run.
    if (threadIdx.x != kWarp) return;
    delivered_.init(1);
    fence_new_barriers();
  }

  PACKDOT_DEVICE int size() const { return args_.splits; }
  PACKDOT_DEVICE int member() const { return blockIdx.x & (size() - 1); }

  /// After these two, every block's barrier is ready.
  PACKDOT_DEVICE void announce() const {
    if (threadIdx.x == kWarp) delivered_.arrive_expecting(size() * args_.quads() * sizeof(float4));
    arrive_in_cluster();
  }
  PACKDOT_DEVICE void meet() const { wait_for_cluster(); }

  PACKDOT_DEVICE void put(int index, const float4& quad) const {
#pragma unroll 2
    for (int other = 0; other < size(); ++other) send(other, own_ + index, quad, delivered_);
  }

  PACKDOT_DEVICE void collect() const { delivered_.wait(0); }

 private:
  template <class T>
  static PACKDOT_DEVICE T* in_register(T* shared) {
    return reinterpret_cast<T*>(held(reinterpret_cast<std::byte*>(shared)));
  }

  const LoraArgs& args_;
  Barrier& delivered_;
  float4* own_;  ///< this block's part of every inbox
};

}  // namespace

Kernel<LoraArgs> hopper_lora_kernel(LoraForm form) { return lora_kernel_with<LoraCluster>(form); }

}  // namespace packdot::cuda
