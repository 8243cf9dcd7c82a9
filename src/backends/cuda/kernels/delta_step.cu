// The delta rule token by token, in f32: the whole of a decode step between its two products. The
// state is in registers, 16 rows to a warp. Since o = decay · Sᵀq + (q · k) · δ, both products take
// the old state, and one exchange of sums serves both.
//
//   before the wait   | prefetch the state to L2 |
//   warps 0 to 2      | convolve q, k or v | barrier | Sᵀk, Sᵀq | barrier | δ | update S | store S
//   warp 3            | β and the decay    |         | Sᵀk, Sᵀq |         | δ, o, norm, gate | ...
#include "backends/cuda/kernels/delta_net.cuh"

namespace packdot::cuda {
namespace {

class DeltaStepBlock {
  static constexpr int kRows = kMaxDeltaHeadSize / kDeltaWarps;
  static constexpr int kGateWarp = DeltaShape::kParts;

 public:
  struct Shared {
    alignas(16) float parts[DeltaShape::kParts][kMaxDeltaHeadSize];
    alignas(16) float sums[2][kDeltaWarps][kMaxDeltaHeadSize];  ///< with q, and with k
    float beta;
    float g;
  };

  PACKDOT_DEVICE DeltaStepBlock(const DeltaArgs& args, Shared& shared)
      : args_(args), shared_(shared) {}

  PACKDOT_DEVICE void run() {
    start_next_kernel();
    prefetch();
    wait_for_previous_kernel();
    const DeltaRows rows(args_, sequence_);
    const float* source = head_state(args_, args_.sources[sequence_], head_);
    float* target = head_state(args_, args_.targets[sequence_], head_);
    if (sequence_ == 0) clear_padding();
    if (rows.tokens == 0 || (args_.chunks > 0 && rows.chunks() > 0)) return;
    request(rows.first);
    for_each_quad([&](Quad& own, int at) { own = load_state_quad(source, at); });
#pragma unroll 1
    for (int token = 0; token < rows.tokens; ++token) {
      const int intermediate = intermediate_slot(token);
      prepare();
      const Quad z = inputs_[kDeltaHistory];
      if (token + 1 < rows.tokens) request(rows.first + token + 1);
      __syncthreads();
      advance(rows.first + token, z);
      if (token + 1 == rows.snapshot_tokens)
        store_state(head_state(args_, args_.snapshots[sequence_], head_));
      store_state(head_state(args_, intermediate, head_));
    }
    store_state(target);
  }

 private:
  PACKDOT_DEVICE int count() const { return args_.shape.size - own_channel(); }
  PACKDOT_DEVICE bool convolves() const { return warp_ < DeltaShape::kParts; }
  PACKDOT_DEVICE int channel() const { return args_.shape.channel(head_, warp_) + own_channel(); }
  static PACKDOT_DEVICE Quad quad_at(const float* row, int col = own_channel()) {
    return load_aligned<4>(row + col, DType::F32);
  }

  PACKDOT_DEVICE int intermediate_slot(int token) const {
    if (token >= args_.intermediate_rows) return -1;
    return args_.intermediates[token * args_.intermediate_stride + sequence_];
  }

  /// The slot may still be changing, but a wrong guess costs only time.
  PACKDOT_DEVICE void prefetch() const {
    constexpr int kLine = 32;
    if (const float* state = head_state(args_, __ldcg(args_.sources + sequence_), head_)) {
      for (int at = threadIdx.x * kLine; at < args_.shape.head_floats(); at += blockDim.x * kLine)
        prefetch_to_l2(state + at);
    }
    if (count() <= 0) return;
    if (convolves()) {
      for (int tap = 0; tap < DeltaNet::kTaps; ++tap)
        prefetch_to_l2(args_.taps.row(tap) + 4 * channel());
    } else if (warp_ == kGateWarp) {
      prefetch_to_l2(args_.norm.data + own_channel() * size_of(args_.norm.type));
      prefetch_to_l2((threadIdx.x % 2 == 0 ? args_.rates : args_.a_bias) + head_);
    }
  }

  PACKDOT_DEVICE void clear_padding() const {
    const int first = DeltaRows::start_of(args_, args_.sequences);
    for (int row = first + warp_; row < args_.tokens; row += kDeltaWarps)
      store_floats(args_.y, row, head_ * args_.shape.size + own_channel(), count(), Quad{});
  }

  /// Calls `body(own copy, place in a state)`.
  template <class Body>
  PACKDOT_DEVICE void for_each_quad(Body body) {
    const DeltaShape& shape = args_.shape;
    if (count() <= 0) return;
#pragma unroll
    for (int token = 0; token < kDeltaHistory && convolves(); ++token)
      body(inputs_[token], shape.history_at(warp_, token) + own_channel());
    if (warp_ * kRows >= shape.size) return;
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      body(state_[i], (warp_ * kRows + i) * shape.size + own_channel());
  }

  PACKDOT_DEVICE void store_state(float* to) {
    if (to)
      for_each_quad([&](const Quad& own, int at) { store_aligned(to + at, DType::F32, own); });
  }

  /// The warp that writes the output keeps z in place of an input, and the norm in place of a tap.
  PACKDOT_DEVICE void request(int row) {
    if (convolves()) {
      inputs_[kDeltaHistory] = load_floats(args_.qkv, row, channel(), count());
#pragma unroll
      for (int tap = 0; tap < DeltaNet::kTaps; ++tap)
        taps_[tap] = load_floats(args_.taps, tap, channel(), count());
    } else if (warp_ == kGateWarp) {
      inputs_[kDeltaHistory] =
          load_floats(args_.z, row, head_ * args_.shape.size + own_channel(), count());
      taps_[0] = load_floats(args_.norm, 0, own_channel(), count());
      gates_ = DeltaGates::load(args_, row, head_);
    }
  }

  PACKDOT_DEVICE void prepare() {
    if (convolves()) {
      const Quad y = convolved(taps_, inputs_);
      store_aligned(shared_.parts[warp_] + own_channel(), DType::F32,
                    warp_ == DeltaShape::kValue ? y : of_unit_length(y));
#pragma unroll
      for (int token = 0; token < kDeltaHistory; ++token) inputs_[token] = inputs_[token + 1];
    } else if (threadIdx.x == kGateWarp * kWarp) {
      shared_.beta = gates_.beta(), shared_.g = gates_.g();
    }
  }

  /// Calls `body(i, element)` with this warp's part of q or k.
  template <class Body>
  PACKDOT_DEVICE void for_each_row(int part, Body body) const {
#pragma unroll
    for (int first = 0; first < kRows; first += 4) {
      const Quad four = quad_at(shared_.parts[part], warp_ * kRows + first);
#pragma unroll
      for (int i = 0; i < 4; ++i) body(first + i, four.v[i]);
    }
  }

  PACKDOT_DEVICE Quad sum_over_warps(int part) const {
    Quad sum = {};
#pragma unroll
    for (int warp = 0; warp < kDeltaWarps; ++warp) {
      const Quad own = quad_at(shared_.sums[part][warp]);
#pragma unroll
      for (int j = 0; j < 4; ++j) sum.v[j] += own.v[j];
    }
    return sum;
  }

  PACKDOT_DEVICE void advance(int row, const Quad& z) {
#pragma unroll
    for (int part = DeltaShape::kQuery; part <= DeltaShape::kKey; ++part) {
      Quad sum = {};
      for_each_row(part, [&](int i, float factor) {
#pragma unroll
        for (int j = 0; j < 4; ++j) sum.v[j] = fmaf(state_[i].v[j], factor, sum.v[j]);
      });
      store_aligned(shared_.sums[part][warp_] + own_channel(), DType::F32, sum);
    }
    const float g = shared_.g, whole = g > kSlowDecay ? 1.0F : 0.0F;
    const float rest = g > kSlowDecay ? expm1f(g) : __expf(g);
    __syncthreads();

    Quad delta = quad_at(shared_.parts[DeltaShape::kValue]);
    const Quad by_key = sum_over_warps(DeltaShape::kKey);
#pragma unroll
    for (int j = 0; j < 4; ++j)
      delta.v[j] = shared_.beta * fmaf(-(whole + rest), by_key.v[j], delta.v[j]);
    if (warp_ == kGateWarp) {
      const float score = dot_of(quad_at(shared_.parts[DeltaShape::kQuery]),
                                 quad_at(shared_.parts[DeltaShape::kKey]));
      Quad o = sum_over_warps(DeltaShape::kQuery);
#pragma unroll
      for (int j = 0; j < 4; ++j) o.v[j] = fmaf(whole + rest, o.v[j], score * delta.v[j]);
      store_floats(args_.y, row, head_ * args_.shape.size + own_channel(), count(),
                   gated_output(args_, o, taps_[0], z));
    }
    for_each_row(DeltaShape::kKey, [&](int i, float key) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& own = state_[i].v[j];
        own = fmaf(whole, own, fmaf(rest, own, key * delta.v[j]));
      }
    });
    __syncthreads();  // before the next token's operands replace these
  }

  const DeltaArgs& args_;
  Shared& shared_;
  int warp_ = warp_index();
  int sequence_ = blockIdx.x / args_.shape.heads;
  int head_ = blockIdx.x % args_.shape.heads;

  Quad state_[kRows] = {};
  Quad inputs_[DeltaNet::kTaps] = {};
  Quad taps_[DeltaNet::kTaps];
  DeltaGates gates_;
};

__global__ void __launch_bounds__(kDeltaThreads, 2)
    delta_step(const __grid_constant__ DeltaArgs args) {
  __shared__ DeltaStepBlock::Shared shared;
  DeltaStepBlock(args, shared).run();
}

}  // namespace

Kernel<DeltaArgs> delta_step_kernel() { return make_kernel<DeltaArgs>(delta_step, "delta_step"); }

}  // namespace packdot::cuda
