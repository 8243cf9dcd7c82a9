// StepBlock on any GPU. Its blocks leave their states in the workspace, and the last to arrive
// merges them, in a fixed order. A second kernel would cost as much, and also where one block has
// all the keys, which the host cannot know.
#include "backends/cuda/kernels/step.cuh"

namespace packdot::cuda {
namespace {

template <int HeadSize>
class WorkspaceExchange {
  static constexpr int kPitch = StepPlan{HeadSize}.state_pitch();
  /// A workspace has any contents, so a ticket counts arrivals only while it bears this mark. Both
  /// of its halves are NaNs that no arithmetic makes.
  static constexpr unsigned long long kMark = 0xFF9E3779'FFB97F00;
  static constexpr unsigned kLanes =
      HeadSize >= 4 * kWarp ? kAllLanes : (1U << HeadSize / 4 % 32) - 1;

 public:
  static constexpr bool kStartsEarly = false;

  struct Shared {};

  PACKDOT_DEVICE WorkspaceExchange(const StepArgs& args, Shared&, int queries, int query)
      : args_(args),
        head_(int64_t{blockIdx.x / args.splits} * queries + query),
        takes_ticket_(query < queries && threadIdx.x % kWarp == 0) {}

  /// The mark cannot be gone again, since this block has yet to arrive.
  PACKDOT_DEVICE void announce() const {
    if (!takes_ticket_) return;
    const unsigned long long seen = __ldcg(ticket());
    if (seen >> 8 != kMark >> 8) atomicCAS(ticket(), seen, kMark);
  }

  PACKDOT_DEVICE void expect(int /*blocks*/) const {}

  PACKDOT_DEVICE void put(int blocks, int col, const float4& quad) const {
    *reinterpret_cast<float4*>(states(blocks) + blockIdx.x % args_.splits * kPitch + col) = quad;
  }

  /// Whether this block is the last.
  PACKDOT_DEVICE bool collect(int blocks) const {
    __threadfence();
    __syncwarp(kLanes);
    const bool last = takes_ticket_ && atomicAdd(ticket(), 1) == kMark + blocks - 1;
    if (last) *ticket() = 0;
    if (!__any_sync(kLanes, last)) return false;
    __threadfence();
    return true;
  }

  PACKDOT_DEVICE float* states(int /*blocks*/) const {
    return args_.states + head_ * args_.splits * kPitch;
  }

 private:
  PACKDOT_DEVICE unsigned long long* ticket() const {
    return reinterpret_cast<unsigned long long*>(args_.tickets + head_);
  }

  const StepArgs& args_;
  int64_t head_;
  bool takes_ticket_;
};

}  // namespace

Kernel<StepArgs> step_kernel(int head_size, StepKind kind) {
  return step_kernel_with<WorkspaceExchange>(head_size, kind);
}

}  // namespace packdot::cuda
