// Both of an adapter's products and the epilogue in one kernel. In a decode step its cost is the
// latency from the end of the Linear to its own, so all that can be loaded before a wait is.
//
// A team of blocks takes a run of tokens that share an adapter. They divide K for the first
// product, and send each other their sums. Then they divide the outputs. Where runs are few,
// several teams repeat the first product, which is cheaper than waiting for each other through
// global memory.
//
// Any order of K serves an MMA if both operands have it, so each lane reads neighbouring elements.
#pragma once

#include "backends/cuda/kernels/lora_outputs.cuh"
#include "backends/cuda/kernels/turn.cuh"

namespace packdot::cuda {

/// A Team is made before a barrier of the block. Then come `announce`, `meet`, `put` for each quad
/// of the block's sums, and `collect`.
template <class Team, LoraForm Form>
class LoraBlock {
  static constexpr int kWarps = LoraArgs::kWarps;
  static constexpr int kRunTokens = LoraArgs::kRunTokens;
  static constexpr int kStepCols = 32;
  /// A batch has all its loads in flight together: q, k and v at rank 16, for a K of 4,096.
  static constexpr int kSteps = 2;
  static constexpr int kTiles = 3;
  using Outputs = LoraOutputs<Form>;

 public:
  struct Shared {
    /// Of each tile, 16 ranks for each token; and last, a quad for each token's squares.
    float4 warp_sums[kWarps][kTiles * kWarp + kRunTokens];
    int tokens[kRunTokens];
    int count;
    int adapter;  ///< or -1
    typename Team::Shared team;
  };

  PACKDOT_DEVICE LoraBlock(const LoraArgs& args, Shared& shared, float4* inbox)
      : args_(args), shared_(shared), inbox_(inbox), team_(args, shared.team, inbox) {}

  PACKDOT_DEVICE void run() const {
    begin_turn(args_.turn);
    if (warp() == 0) find_run();
    __syncthreads();
    if (shared_.count == 0) return;
    const bool adapted = shared_.adapter >= 0;
    Batch batch;
    if (adapted) {
      team_.announce();
      batch = load_batch(0, warp_col());
    }
    const int step = gridDim.x * kWarps * LoraArgs::kStripCols;
    int strip = (blockIdx.x * kWarps + warp()) * LoraArgs::kStripCols;
    typename Outputs::Factors factors = own_outputs().load_factors(strip);
    if (adapted) {
      prefetch();
      own_outputs().prefetch(strip + step, step);
    }
    wait_for_operands(args_.turn);
    if (adapted) shrink(batch);
    const Outputs outputs = own_outputs();
    const bool beside = args_.turn == Turn::Follows;
    typename Outputs::Inputs inputs;
    if (!beside) inputs = outputs.load_inputs(strip);
    if (adapted) add_up();
    for (bool waits = beside;; waits = false) {
      const typename Outputs::Update update = outputs.update(strip, factors);
      if (waits) {
        end_turn(args_.turn);
        inputs = outputs.load_inputs(strip);
      }
      const typename Outputs::Inputs own = inputs;
      const bool more = strip + step < args_.outputs;
      if (more) {
        factors = outputs.load_factors(strip + step);
        inputs = outputs.load_inputs(strip + step);
      }
      outputs.store(strip, own, update);
      if (!more) return;
      strip += step;
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  static PACKDOT_DEVICE int warp() { return threadIdx.x / kWarp; }
  PACKDOT_DEVICE int col_step() const { return team_.size() * kWarps * kStepCols; }
  PACKDOT_DEVICE int warp_col() const { return (team_.member() * kWarps + warp()) * kStepCols; }
  /// This lane's first element of a.
  PACKDOT_DEVICE const uint16_t* own_a() const {
    const int row = shared_.adapter * args_.tiles() * kTileRows + lane() / 4;
    return args_.a + int64_t{row} * args_.inputs + lane() % 4 * 8;
  }
  /// The first product's result in bf16, in the order of the sums.
  PACKDOT_DEVICE uint2* narrow() const {
    return reinterpret_cast<uint2*>(inbox_ + team_.size() * args_.quads());
  }

  /// Made twice, since the first product has no registers to spare.
  PACKDOT_DEVICE Outputs own_outputs() const {
    return {args_, shared_.tokens, shared_.count, shared_.adapter, narrow()};
  }

  /// The runs follow the order in which their adapters first appear in the band.
  PACKDOT_DEVICE void find_run() const {
    const auto adapter_at = [&](int token) {
      const int adapter = token < args_.tokens ? args_.adapters[token] : -1;
      return adapter >= 0 && adapter < args_.adapter_count ? adapter : -1;
    };
    if (args_.tokens == 1) {
      if (lane() == 0) shared_.tokens[0] = 0, shared_.count = 1, shared_.adapter = adapter_at(0);
      return;
    }
    const int first = blockIdx.y / args_.runs * LoraArgs::kBandTokens + lane();
    const auto tokens_where = [](bool low, bool high) {
      return __ballot_sync(kAllLanes, low) | uint64_t{__ballot_sync(kAllLanes, high)} << kWarp;
    };
    const int low = adapter_at(first), high = adapter_at(first + kWarp);
    uint64_t left = tokens_where(first < args_.tokens, first + kWarp < args_.tokens), same = 0;
    int skipped = blockIdx.y % args_.runs * kRunTokens, adapter = -1;
    for (; left != 0; left &= ~same) {
      const int leader = __ffsll(left) - 1;
      adapter = __shfl_sync(kAllLanes, leader < kWarp ? low : high, leader);
      same = tokens_where(low == adapter, high == adapter) & left;
      if (skipped < __popcll(same)) break;
      skipped -= (__popcll(same) + kRunTokens - 1) / kRunTokens * kRunTokens;
    }
    for (int own = lane(); own < LoraArgs::kBandTokens; own += kWarp) {
      const int place = __popcll(same & ((uint64_t{1} << own) - 1)) - skipped;
      if ((left & same) >> own & 1 && place >= 0 && place < kRunTokens)
        shared_.tokens[place] = first - lane() + own;
    }
    if (lane() > 0) return;
    shared_.count = left != 0 ? min(__popcll(same) - skipped, kRunTokens) : 0;
    shared_.adapter = adapter;
  }

  /// A lane's eight columns of two rows for each step and tile, and those of the norm.
  struct Batch {
    Words<4> a[kSteps][kTiles][2];
    Floats<8> norm[kSteps];
  };

  /// What lies beyond the last tile or column is zero.
  PACKDOT_DEVICE Batch load_batch(int first_tile, int first_col) const {
    const uint16_t* const a = own_a();
    const int own = lane() % 4 * 8;
    Batch batch = {.norm = {Floats<8>::all(1), Floats<8>::all(1)}};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int col = first_col + step * col_step();
      const bool inside = col + own < args_.inputs;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const int row = first_tile * kTileRows + i * kTileRows / 2;
        if (inside && first_tile + i / 2 < args_.tiles())
          batch.a[step][i / 2][i % 2] =
              *reinterpret_cast<const Words<4>*>(a + (row * args_.inputs + col));
      }
      if (inside && args_.norm)
        batch.norm[step] = load_aligned<8>(args_.norm + col + own, DType::F32);
    }
    return batch;
  }

  /// This block's later batches, and its share of what the next AddLora will want first.
  PACKDOT_DEVICE void prefetch() const {
    constexpr int kLineBytes = 64;
    const uint16_t* const a = own_a();
#pragma unroll 1
    for (int col = warp_col() + kSteps * col_step(); col + kStepCols <= args_.inputs;
         col += col_step()) {
#pragma unroll 2
      for (int row = 0; row < args_.tiles() * kTileRows; row += kTileRows / 2)
        prefetch_to_l2(a + row * args_.inputs + col);
    }
    const std::byte* const next = args_.next_a + int64_t{shared_.adapter} * args_.next_bytes;
#pragma unroll 1
    for (int at = (blockIdx.x * LoraArgs::kThreads + threadIdx.x) * kLineBytes;
         at < args_.next_bytes; at += gridDim.x * LoraArgs::kThreads * kLineBytes)
      prefetch_to_l2(next + at);
  }

  /// Sends the team this block's share of a · x, and of the squares of x. `batch` is the first.
  PACKDOT_DEVICE void shrink(Batch& batch) const {
    const std::byte* const x = args_.x.row(shared_.tokens[min(lane() / 4, shared_.count - 1)]);
    float sums[kTiles][4] = {}, squares = 0;
    for (int tile = 0, col = warp_col();; batch = load_batch(tile, col)) {
      multiply(batch, x, col + lane() % 4 * 8, sums, squares);
      if ((col += kSteps * col_step()) < args_.inputs) continue;
      if (tile == 0) team_.meet();
      add_warps(sums, squares, tile);
      if ((tile += kTiles) >= args_.tiles()) return;
      __syncthreads();
      col = warp_col(), squares = 0;
      memset(sums, 0, sizeof sums);
    }
  }

  PACKDOT_DEVICE void multiply(const Batch& batch, const std::byte* x, int first_col,
                               float (&sums)[kTiles][4], float& squares) const {
    Floats<8> values[kSteps];
    with_constant_type(args_.x.type, [&](DType type) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int col = min(first_col + step * col_step(), args_.inputs - 8);
        values[step] = load_aligned<8>(x + col * static_cast<int>(size_of(type)), type);
      }
    });
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto &v = values[step].v, &norm = batch.norm[step].v;
      uint32_t pairs[4];
      float own = 0;
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        own += fmaf(v[i], v[i], v[i + 1] * v[i + 1]);
        pairs[i / 2] = pack_bf16x2(v[i] * norm[i], v[i + 1] * norm[i + 1]);
      }
      if (first_col + step * col_step() < args_.inputs) squares += own;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const auto& [upper, lower] = batch.a[step][i % kTiles];
        const int at = i / kTiles * 2;
        mma_bf16(sums[i % kTiles], {upper.v[at], lower.v[at], upper.v[at + 1], lower.v[at + 1]},
                 pairs[at], pairs[at + 1]);
      }
    }
  }

  PACKDOT_DEVICE void add_warps(const float (&sums)[kTiles][4], float squares, int tile) const {
    constexpr int kSquaresAt = kTiles * kWarp;
    float* const own = &shared_.warp_sums[warp()][0].x;
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int token = lane() % 4 * 2 + i % 2, rank = lane() / 4 + i / 2 % 2 * 8;
      own[(i / 4 * kRunTokens + token) * kTileRows + rank] = sums[i / 4][i % 4];
    }
    own[4 * kSquaresAt + lane()] = squares;
    __syncthreads();
    const int index = threadIdx.x;
    const bool of_squares = tile == 0 && index >= kSquaresAt && index < kSquaresAt + kRunTokens;
    if (!of_squares && warp() >= min(args_.tiles() - tile, kTiles)) return;
    float4 total = {};
#pragma unroll
    for (const auto& each : shared_.warp_sums) add(total, each[index]);
    team_.put(index + (of_squares ? args_.tiles() - kTiles : tile) * kWarp, total);
  }

  /// Every block makes all of `narrow`, with the norm's factors.
  PACKDOT_DEVICE void add_up() const {
    team_.collect();
    const int squares_at = args_.tiles() * kWarp;
#pragma unroll 1
    for (int index = threadIdx.x; index < squares_at; index += LoraArgs::kThreads) {
      float4 sum = {}, squares = {};
#pragma unroll 8
      for (int member = 0; member < team_.size(); ++member) {
        add(sum, inbox_[member * args_.quads() + index]);
        add(squares, inbox_[member * args_.quads() + squares_at + lane() / 4]);
      }
      const float total = (squares.x + squares.y) + (squares.z + squares.w);
      const float factor = args_.norm ? rsqrtf(fmaf(total, args_.mean_factor, args_.eps)) : 1;
      narrow()[index] = {pack_bf16x2(sum.x * factor, sum.y * factor),
                         pack_bf16x2(sum.z * factor, sum.w * factor)};
    }
    __syncthreads();
  }

  static PACKDOT_DEVICE void add(float4& sum, const float4& more) {
    sum.x += more.x, sum.y += more.y, sum.z += more.z, sum.w += more.w;
  }

  const LoraArgs& args_;
  Shared& shared_;
  float4* inbox_;  ///< LoraArgs::quads for each member of the team
  Team team_;
};

/// Its registers leave room for a block of `matvec` beside it.
template <class Team, LoraForm Form>
__global__ void __launch_bounds__(LoraArgs::kThreads, 2)
    add_lora(const __grid_constant__ LoraArgs args) {
  __shared__ typename LoraBlock<Team, Form>::Shared shared;
  extern __shared__ float4 lora_inbox[];
  LoraBlock<Team, Form>(args, shared, lora_inbox).run();
}

template <class Team>
Kernel<LoraArgs> lora_kernel_with(LoraForm form) {
  using enum LoraForm;
  return make_kernel<LoraArgs>(form == Plain    ? add_lora<Team, Plain>
                               : form == SwiGlu ? add_lora<Team, SwiGlu>
                                                : add_lora<Team, Any>,
                               "add_lora");
}

}  // namespace packdot::cuda
