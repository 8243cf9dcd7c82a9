// RangeMatvecBlock on TMA, at 1 and 2 bits. A block's weights are mostly in shared memory before
// the kernel before it ends, so its time is that of its instructions and barriers.
#include "backends/cuda/kernels/hopper/ptx.cuh"
#include "backends/cuda/kernels/integer_units.cuh"
#include "backends/cuda/kernels/range_matvec.cuh"

namespace packdot::cuda {
namespace {

template <SchemeId Id>
struct BulkCopier {
  using Decode = Decoder<Id>;
  using Shared = Barrier[RangePlan::kMostStages];
  static constexpr bool kStartsEarly = true;
  static constexpr int kCols = RangePlan(Id, true).unit.cols;
  static constexpr int kCodeBytes = RangePlan(Id, true).unit.code_bytes;

  const MatvecArgs& args;
  Shared& filled;

  PACKDOT_DEVICE void open() const {
    if (const int lane = threadIdx.x % kWarp; lane < args.stages) filled[lane].init(1);
    publish_barriers();
  }

  PACKDOT_DEVICE void request(std::byte* to, const std::byte* tile, int col, int stage) const {
    const int shift = Decode::group_shift(args.weights);
    const int group_bytes = max(kCols >> shift, 1) * Decode::kGroupBytes;
    if (!elect_one()) return;
    filled[stage].arrive_expecting(kCodeBytes + group_bytes);
    stream_bytes(to, tile + col * (kCodeBytes / kCols), kCodeBytes, filled[stage]);
    stream_bytes(to + kCodeBytes,
                 tile + args.weights.groups_at + (col >> shift) * Decode::kGroupBytes, group_bytes,
                 filled[stage]);
  }

  PACKDOT_DEVICE void commit() const {}
  PACKDOT_DEVICE void await(const RingCursor& at) const { filled[at.stage].wait(at.parity); }
};

template <SchemeId Id>
__global__ void __launch_bounds__(RangePlan::kWarps* kWarp, 2)
    integer_matvec(const __grid_constant__ MatvecArgs args) {
  extern __shared__ __align__(1024) std::byte shared[];
  RangeMatvecBlock<IntegerUnits<Id>, BulkCopier<Id>>(args, held(shared)).run();
}

}  // namespace

Kernel<MatvecArgs> hopper_integer_matvec_kernel(SchemeId id) {
  return make_kernel<MatvecArgs>(
      id == SchemeId::Sign ? integer_matvec<SchemeId::Sign> : integer_matvec<SchemeId::Int2>,
      "integer_matvec");
}

}  // namespace packdot::cuda
