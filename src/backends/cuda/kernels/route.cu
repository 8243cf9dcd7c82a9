#include "backends/cuda/kernels/route.cuh"

namespace packdot::cuda {
namespace {

/// A float as the sum of two tf32. Three products of such parts ("3xTF32") come within 2^-20 of the
/// product of the floats.
template <int N>
struct SplitFloats {
  uint32_t high[N];
  uint32_t low[N];

  PACKDOT_DEVICE void set(int i, float value) {
    high[i] = __float_as_uint(value) & 0xFFFFE000;
    low[i] = __float_as_uint(value - __uint_as_float(high[i]));
  }
};

/// Operands go from memory straight to the MMA. The order of K is free, so lane 4g + t takes four
/// neighbouring columns of rows g and g + 8 and of token g.
template <size_t ShapeIndex, bool Plain>
class RouterBlock {
  static constexpr int kExperts = kRouterShapes[ShapeIndex].experts;
  static constexpr int kTokens = kRouterShapes[ShapeIndex].tokens;
  static constexpr int kPitch = kRouterShapes[ShapeIndex].sums_pitch();
  static constexpr int kWarps = RouterShape::kWarps;
  static constexpr int kChunk = RouterShape::kChunk;
  /// Chunks whose loads are in flight together.
  static constexpr int kBatch = kTokens == 8 && Plain ? 2 : 1;

 public:
  PACKDOT_DEVICE explicit RouterBlock(const RouterArgs& args)
      : args_(args), split_(blockIdx.x % args.logits.splits) {
    const int expert_blocks = (args.logits.experts + kExperts - 1) / kExperts;
    const int job = blockIdx.x / args.logits.splits;
    first_expert_ = job % expert_blocks * kExperts;
    first_token_ = job / expert_blocks * kTokens;
  }

  PACKDOT_DEVICE void run(float* shared) {
    const int first = (split_ * kWarps + warp_index()) * kChunk;
    const int step = args_.logits.splits * kWarps * kChunk;
    start_next_kernel();
    if (first_token_ == 0) {
      for (int col = first; col < args_.cols; col += step) prefetch(col + lane() % 4 * 4);
    }
    wait_for_previous_kernel();
#pragma unroll 1
    for (int col = first; col < args_.cols; col += kBatch * step) {
      Chunk chunks[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        chunks[i] = load(col + i * step < args_.cols ? col + i * step : col);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (col + i * step < args_.cols) multiply(chunks[i], col + i * step);
      }
    }
    store_sums(shared + warp_index() * kTokens * kPitch);
    __syncthreads();
    write(shared);
  }

 private:
  struct Chunk {
    Quad weights[kExperts / 8];
    Quad x[kTokens / 8];
    Quad norm;
    Quad rounded_norm;
  };

  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  /// Rows past the end repeat the last one, and their sums are dropped.
  PACKDOT_DEVICE int expert(int octet) const {
    return min(first_expert_ + 8 * octet + lane() / 4, args_.logits.experts - 1);
  }
  PACKDOT_DEVICE int token(int octet) const { return first_token_ + 8 * octet + lane() / 4; }

  PACKDOT_DEVICE bool rounds() const { return Plain && args_.rounded && first_expert_ == 0; }

  PACKDOT_DEVICE void prefetch(int col) const {
    if (col >= args_.cols) return;
#pragma unroll
    for (int i = 0; i < kExperts / 8; ++i) prefetch_to_l2(args_.weights.row(expert(i)) + 4 * col);
    if (args_.norm) prefetch_to_l2(args_.norm.data + col * size_of(args_.norm.type));
    if (rounds() && args_.rounded_norm) prefetch_to_l2(args_.rounded_norm.data + 4 * col);
  }

  PACKDOT_DEVICE Chunk load(int first) const {
    const int col = first + lane() % 4 * 4;
    const auto quad = [&](const Rows& from, int row) {
      if constexpr (Plain) return load_aligned<4>(from.row(row) + 4 * col, DType::F32);
      return load_floats(from, row, col, args_.cols - col);
    };
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kExperts / 8; ++i) chunk.weights[i] = quad(args_.weights, expert(i));
#pragma unroll
    for (int n = 0; n < kTokens / 8; ++n)
      chunk.x[n] = quad(args_.x, min(token(n), args_.tokens - 1));
    chunk.norm = args_.norm ? quad(args_.norm, 0) : Quad::all(1);
    chunk.rounded_norm =
        rounds() && args_.rounded_norm ? quad(args_.rounded_norm, 0) : Quad::all(1);
    return chunk;
  }

  PACKDOT_DEVICE void multiply(Chunk& chunk, int first) {
#pragma unroll
    for (int n = 0; n < kTokens / 8; ++n) {
      Quad rounded;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        squares_[n] = fmaf(chunk.x[n].v[i], chunk.x[n].v[i], squares_[n]);
        rounded.v[i] = chunk.x[n].v[i] * chunk.rounded_norm.v[i];
        chunk.x[n].v[i] *= chunk.norm.v[i];
      }
      if (rounds() && token(n) < args_.tokens) {
        store_aligned(args_.rounded.row(token(n)) + 2 * (first + lane() % 4 * 4), DType::BF16,
                      rounded);
      }
    }
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
      SplitFloats<2> b[kTokens / 8];
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) b[i / 2].set(i % 2, chunk.x[i / 2].v[k + i % 2]);
#pragma unroll
      for (int t = 0; t < kExperts / 16; ++t) {
        SplitFloats<4> a;
#pragma unroll
        for (int i = 0; i < 4; ++i) a.set(i, chunk.weights[2 * t + i % 2].v[k + i / 2]);
#pragma unroll
        for (int n = 0; n < kTokens / 8; ++n) {
          mma_tf32(sums_[t][n], a.low, b[n].high);
          mma_tf32(sums_[t][n], a.high, b[n].low);
          mma_tf32(sums_[t][n], a.high, b[n].high);
        }
      }
    }
  }

  PACKDOT_DEVICE void store_sums(float* own) const {
#pragma unroll
    for (int n = 0; n < kTokens / 8; ++n) {
#pragma unroll
      for (int i = 0; i < kExperts / 4; ++i) {
        const int m = 8 * n + lane() % 4 * 2 + i % 2;
        own[m * kPitch + i / 2 * 8 + lane() / 4] = sums_[i / 4][n][i % 4];
      }
      const float squares = reduce_lanes<4>(squares_[n], Sum());
      if (lane() % 4 == 0) own[(8 * n + lane() / 4) * kPitch + kExperts] = squares;
    }
  }

  /// Adds the warps' sums in a fixed order.
  PACKDOT_DEVICE void write(const float* sums) const {
    const LogitParts& out = args_.logits;
    const int tokens = min(args_.tokens - first_token_, kTokens);
    for (int i = threadIdx.x; i < tokens * (kExperts + 1); i += kWarps * kWarp) {
      const int m = i / (kExperts + 1), e = i % (kExperts + 1);
      float total = 0.0F;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) total += sums[(warp * kTokens + m) * kPitch + e];
      float* part = out.part(first_token_ + m, split_);
      if (e < kExperts && first_expert_ + e < out.squares_at()) part[first_expert_ + e] = total;
      if (e == kExperts && first_expert_ == 0) part[out.squares_at()] = total;
    }
  }

  const RouterArgs& args_;
  int split_;
  int first_expert_;
  int first_token_;
  float sums_[kExperts / 16][kTokens / 8][4] = {};
  float squares_[kTokens / 8] = {};
};

template <size_t ShapeIndex, bool Plain>
__global__ void __launch_bounds__(RouterShape::kWarps* kWarp)
    router(const __grid_constant__ RouterArgs args) {
  extern __shared__ float sums[];
  RouterBlock<ShapeIndex, Plain>(args).run(sums);
}

__global__ void __launch_bounds__(ChooseArgs::kWarps* kWarp)
    choose(const __grid_constant__ ChooseArgs args) {
  extern __shared__ __align__(16) std::byte shared[];
  start_next_kernel();
  wait_for_previous_kernel();
  const int token = blockIdx.x * ChooseArgs::kWarps + warp_index();
  if (token >= args.tokens) return;
  const Choice own = Chooser(args.router, shared + warp_index() * args.router.scratch_bytes())
                         .choose(token, args.choices.per_token);
  store_choice(args.choices, token, own);
  if (args.norm_factors && threadIdx.x % kWarp == 0) args.norm_factors[token] = own.norm_factor;
}

}  // namespace

Kernel<RouterArgs> router_kernel(size_t shape, bool plain) {
  return make_kernel<RouterArgs>(!plain       ? router<0, false>
                                 : shape == 0 ? router<0, true>
                                              : router<1, true>,
                                 "router");
}

Kernel<ChooseArgs> choose_kernel() { return make_kernel<ChooseArgs>(choose, "choose"); }

}  // namespace packdot::cuda
