// All of a chunk that does not depend on the state. A block convolves one key head and its value
// heads, multiplies q and k by k on the tensor cores, and gives each value head's triangular system
// to a warp, which solves it in f32 with a lane to each column.
#include "backends/cuda/kernels/delta_net.cuh"
#include "backends/cuda/kernels/reader.cuh"
#include "backends/cuda/kernels/scan.cuh"

namespace packdot::cuda {
namespace {

class ChunkBlock {
  static constexpr int kWarpTokens = kChunkTokens / kDeltaWarps;
  static constexpr int kProductPitch = kChunkTokens + 4;

 public:
  struct Shared {
    ChunkKeys keys;
    alignas(16) float products[2][kChunkTokens][kProductPitch];  ///< q · k, and k · k
  };

  PACKDOT_DEVICE ChunkBlock(const DeltaArgs& args, Shared& shared) : args_(args), shared_(shared) {}

  PACKDOT_DEVICE void run() {
    start_next_kernel();
    wait_for_previous_kernel();
    if (!locate()) return;
    const DeltaShape& shape = args_.shape;
    ChunkKeys& keys = args_.chunk_keys[int64_t{chunk_} * shape.key_heads + key_head_];
#pragma unroll 1
    for (int part = DeltaShape::kQuery; part <= DeltaShape::kKey; ++part) {
      convolve(shape.head_of(key_head_, 0), part, [&](int t, const Quad& y) {
        const Quad unit = of_unit_length(y);
        store_aligned(keys.parts[part][t] + own_channel(), DType::F16, unit);
        store_aligned(shared_.keys.parts[part][t] + own_channel(), DType::F16, unit);
      });
    }
    __syncthreads();
    multiply_keys();
#pragma unroll 1
    for (int i = 0; i < shape.sharing(); ++i) {
      const int head = shape.head_of(key_head_, i);
      convolve(head, DeltaShape::kValue, [&](int t, const Quad& y) {
        store_aligned(values_of(head).values[t] + own_channel(), DType::F32, y);
      });
    }
    __syncthreads();
#pragma unroll 1
    for (int i = warp_; i < shape.sharing(); i += kDeltaWarps) solve(shape.head_of(key_head_, i));
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  PACKDOT_DEVICE ChunkValues& values_of(int head) const {
    return args_.chunk_values[int64_t{chunk_} * args_.shape.heads + head];
  }
  PACKDOT_DEVICE bool holds(int token) const { return token >= 0 && token < tokens_; }

  /// Chunks are numbered through all sequences. Returns false beyond the last.
  PACKDOT_DEVICE bool locate() {
    for (int first = 0, before = 0; first < args_.sequences; first += kWarp) {
      const DeltaRows rows(args_, min(first + lane(), args_.sequences - 1));
      const int own = first + lane() < args_.sequences ? rows.chunks() : 0;
      const int through = before + scan_lanes(own);
      if (const unsigned later = __ballot_sync(kAllLanes, through > chunk_)) {
        const int holder = __ffs(later) - 1;
        first_row_ = __shfl_sync(kAllLanes, rows.first, holder);
        tokens_ = __shfl_sync(kAllLanes, rows.tokens, holder);
        first_token_ =
            __shfl_sync(kAllLanes, (chunk_ - through + own) * kChunkTokens - rows.lead(), holder);
        source_ = args_.sources[first + holder];
        return true;
      }
      before = __shfl_sync(kAllLanes, through, kWarp - 1);
    }
    return false;
  }

  /// Calls `use(place in the chunk, result)` for this warp's tokens, with zeros for padding.
  template <class Use>
  PACKDOT_DEVICE void convolve(int head, int part, Use use) const {
    const int channel = args_.shape.channel(head, part) + own_channel();
    const int first = first_token_ + warp_ * kWarpTokens;
    Quad taps[DeltaNet::kTaps], inputs[kDeltaHistory + kWarpTokens];
#pragma unroll
    for (int tap = 0; tap < DeltaNet::kTaps; ++tap)
      taps[tap] = load_floats(args_.taps, tap, channel, 4);
    with_reader<4>(args_.qkv, true, [&](auto read) {
#pragma unroll
      for (int i = 0; i < kDeltaHistory + kWarpTokens; ++i)
        inputs[i] =
            read(first_row_ + min(max(first + i - kDeltaHistory, 0), tokens_ - 1), channel, 4);
    });
    if (first < kDeltaHistory) {
      const float* state = head_state(args_, source_, head);
#pragma unroll
      for (int i = 0; i < kDeltaHistory + kWarpTokens; ++i) {
        if (const int kept = first + i; kept >= 0 && kept < kDeltaHistory)
          inputs[i] = load_state_quad(state, args_.shape.history_at(part, kept) + own_channel());
      }
    }
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i)
      use(warp_ * kWarpTokens + i, holds(first + i) ? convolved(taps, inputs + i) : Quad{});
  }

  /// A warp takes a quarter of either product.
  PACKDOT_DEVICE void multiply_keys() const {
    const int part = warp_ / 4, row = warp_ / 2 % 2 * 16, col = warp_ % 2 * 16;
    const auto& keys = shared_.keys.parts[DeltaShape::kKey];
    float sums[2][4] = {};
#pragma unroll
    for (int k = 0; k < kMaxDeltaHeadSize; k += 16) {
      uint32_t a[4], b[4];
      load_matrices(a, shared_.keys.parts[part][row + lane() % 16] + k + lane() / 16 * 8);
      load_matrices(b, keys[col + lane() % 8 + lane() / 16 * 8] + k + lane() / 8 % 2 * 8);
      mma_f16(sums[0], a, b[0], b[1]);
      mma_f16(sums[1], a, b[2], b[3]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      shared_.products[part][row + lane() / 4 + i / 2 % 2 * 8]
                      [col + i / 4 * 8 + lane() % 4 * 2 + i % 2] = sums[i / 4][i % 4];
    }
  }

  /// The decays factor out of the system. Each is a sum of its own tokens' g, since a difference of
  /// running sums would lose the slow ones that follow a fast one.
  PACKDOT_DEVICE void solve(int head) const {
    const int j = lane(), token = first_token_ + j;
    const DeltaGates own =
        holds(token) ? DeltaGates::load(args_, first_row_ + token, head) : DeltaGates();
    const float own_beta = own.beta(), own_g = own.g();
    const auto& [queries, keys] = shared_.products;
    ChunkValues& out = values_of(head);
    float column[kChunkTokens], since = 0.0F;
#pragma unroll
    for (int t = 0; t < kChunkTokens; ++t) {
      float sums[2] = {t == j ? 1.0F : 0.0F};
#pragma unroll
      for (int i = 0; i < t; ++i) sums[i % 2] = fmaf(-keys[t][i], column[i], sums[i % 2]);
      column[t] = __shfl_sync(kAllLanes, own_beta, t) * (sums[0] + sums[1]);
      const float g = __shfl_sync(kAllLanes, own_g, t);
      since += t > j ? g : 0.0F;
      const float decay = t < j ? 0.0F : __expf(since);
      out.solve[t][j] = narrow(DType::F16, decay * column[t], 0.0F);
      out.scores[t][j] = narrow(DType::F16, decay * queries[t][j], 0.0F);
    }
    out.from_start[j] = expf(scan_lanes(own_g));
    out.to_end[j] = __expf(since);
  }

  const DeltaArgs& args_;
  Shared& shared_;
  int warp_ = warp_index();
  int chunk_ = blockIdx.x / args_.shape.key_heads;
  int key_head_ = blockIdx.x % args_.shape.key_heads;
  int first_row_;  ///< these three are of the sequence
  int tokens_;
  int source_;
  int first_token_;  ///< of the chunk, counted in the sequence; it may be negative
};

__global__ void __launch_bounds__(kDeltaThreads, 3)
    delta_chunks(const __grid_constant__ DeltaArgs args) {
  __shared__ ChunkBlock::Shared shared;
  ChunkBlock(args, shared).run();
}

}  // namespace

Kernel<DeltaArgs> delta_chunks_kernel() {
  return make_kernel<DeltaArgs>(delta_chunks, "delta_chunks");
}

}  // namespace packdot::cuda
