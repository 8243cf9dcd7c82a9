// The product for up to four tokens, where the aim is never to let memory idle.
//
// One block runs on each multiprocessor and takes whole tiles in turn. It fills half of the
// multiprocessor, so the next kernel's block is already there, with its ring full of weights, when
// this one ends. One warp copies, most multiply, and two add up their sums and write the outputs.
#pragma once

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/hopper/linear.h"
#include "backends/cuda/kernels/hopper/ptx.cuh"
#include "backends/cuda/kernels/hopper/turn.cuh"
#include "backends/cuda/kernels/tile_reader.cuh"

namespace packdot::cuda {

template <SchemeId Id>
class MatvecBlock {
  using Decode = Decoder<Id>;
  using Plan = MatvecPlan;
  static constexpr int kWarps = Plan(scheme_of(Id)).warps;
  static constexpr int kRingAt = Plan(scheme_of(Id)).ring_at();
  static constexpr int kWarpCols = Plan(scheme_of(Id)).warp_cols;
  static constexpr int kCols = Plan(scheme_of(Id)).stage.cols;
  static constexpr int kGroupsAt = Plan(scheme_of(Id)).stage.code_bytes;
  static constexpr int kSupersAt = Plan(scheme_of(Id)).stage.supers_at();
  static constexpr int kStageBytes = Plan(scheme_of(Id)).stage.bytes();

  struct Header {
    StageBarriers ring[Plan::kMostStages];
    StageBarriers sums[Plan::kWriters];
    float squares[Plan::kTokens][kWarps];
  };
  static_assert(sizeof(Header) <= Plan::kSumsAt);

 public:
  static constexpr int kThreads = Plan(scheme_of(Id)).threads();

  PACKDOT_DEVICE MatvecBlock(const MatvecArgs& args, std::byte* shared)
      : args_(args), shared_(shared), header_(*reinterpret_cast<Header*>(shared)) {}

  PACKDOT_DEVICE void run() {
    begin_turn(args_.turn);
    if (threadIdx.x < args_.stages) {
      header_.ring[threadIdx.x].filled.init(1);
      header_.ring[threadIdx.x].drained.init(kWarps);
    }
    if (threadIdx.x < Plan::kWriters) {
      header_.sums[threadIdx.x].filled.init(kWarps);
      header_.sums[threadIdx.x].drained.init(1);
    }
    publish_barriers();
    if (warp_ < kWarps) {
      multiply_tiles();
    } else if (warp_ < kWarps + Plan::kWriters) {
      write_tiles(warp_ - kWarps);
      if (blockIdx.x == 0) end_turn(args_.turn);
    } else if (lane() == 0) {
      copy_tiles();
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  PACKDOT_DEVICE std::byte* stage(int index) const {
    return shared_ + kRingAt + index * kStageBytes;
  }
  PACKDOT_DEVICE std::byte* token(int index) const {
    return stage(args_.stages) + index * Plan::token_pitch(args_.weights.cols);
  }
  /// A warp's sums: for each of 8 pairs of rows and 4 tokens, the lower row and the upper.
  PACKDOT_DEVICE float2* sums(int writer, int warp) const {
    return reinterpret_cast<float2*>(shared_ + Plan::kSumsAt) + (writer * kWarps + warp) * kWarp;
  }

  /// Weights depend on no earlier kernel, so this never waits for one.
  PACKDOT_DEVICE void copy_tiles() const {
    const TiledMatrix& w = args_.weights;
    const int shift = Decode::group_shift(w);
    RingCursor at;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < w.tile_count(); tile += gridDim.x) {
      const std::byte* from = w.tile(tile);
#pragma unroll 1
      for (int col = 0; col < w.cols; col += kCols, at.advance(args_.stages)) {
        const int last = min(w.cols - col, kCols) - 1;
        const int codes = (last / kSlab + 1) * Decode::kSlabBytes;
        const int groups = ((last >> shift) + 1) * Decode::kGroupBytes;
        const int supers = (last / kSuperGroup + 1) * Decode::kSuperGroupBytes;
        auto& [filled, drained] = header_.ring[at.stage];
        std::byte* to = stage(at.stage);
        drained.wait(at.parity ^ 1);
        filled.arrive_expecting(codes + groups + supers);
        stream_bytes(to, from + col / kSlab * Decode::kSlabBytes, codes, filled);
        if constexpr (Decode::kGroupBytes > 0) {
          stream_bytes(to + kGroupsAt, from + w.groups_at + (col >> shift) * Decode::kGroupBytes,
                       groups, filled);
        }
        if constexpr (Decode::kSuperGroupBytes > 0) {
          stream_bytes(to + kSupersAt,
                       from + w.supers_at + col / kSuperGroup * Decode::kSuperGroupBytes, supers,
                       filled);
        }
      }
    }
  }

  /// The first of the eight columns that this lane stages in a round. A warp stages just the
  /// columns that it multiplies, and so waits for no other.
  PACKDOT_DEVICE int staged_col(int round) const {
    const int own = 8 * (round * kWarp + lane());
    return own / kWarpCols * kCols + warp_ * kWarpCols + own % kWarpCols;
  }

  PACKDOT_DEVICE void copy_token(int m) const {
    for (int round = 0; staged_col(round) < args_.weights.cols; ++round) {
      copy_async(token(m) + 2 * staged_col(round), args_.x.row(m) + 2 * staged_col(round), true);
    }
  }

  /// The norm's other factor is the same for a whole token, so it waits for the outputs.
  PACKDOT_DEVICE void round_token(int m) const {
    constexpr int kBatch = 16 / kWarps;
    const int cols = args_.weights.cols;
    float squares = 0.0F;
    for (int first = 0; staged_col(first) < cols; first += kBatch) {
      Floats<8> x[kBatch], weight[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int col = min(staged_col(first + i), cols - 8);
        x[i] = load_aligned<8>(args_.x.row(m) + 4 * col, DType::F32);
        weight[i] = args_.norm ? load_aligned<8>(args_.norm + col, DType::F32) : Floats<8>::all(1);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        // A branch here would hold back the loads above until the round before was done.
        const int col = staged_col(first + i);
        float own = 0.0F;
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          own = fmaf(x[i].v[j], x[i].v[j], own);
          x[i].v[j] *= weight[i].v[j];
        }
        squares += col < cols ? own : 0.0F;
        if (col < cols) store_aligned(token(m) + 2 * col, DType::BF16, x[i]);
      }
    }
    squares = reduce_lanes(squares, Sum());
    if (lane() == 0) header_.squares[m][warp_] = squares;
  }

  PACKDOT_DEVICE void stage_tokens() const {
    if (args_.norm) {
      const int first = 32 * (blockIdx.x * kWarps * kWarp + threadIdx.x);
      if (first < args_.weights.cols) prefetch_to_l2(args_.norm + first);
    }
    wait_for_operands(args_.turn);
    for (int m = 0; m < args_.tokens; ++m) {
      args_.x.type == DType::F32 ? round_token(m) : copy_token(m);
    }
    commit_copies();
    wait_for_copies<0>();
    __syncwarp();
  }

  /// The MMA has eight columns for the four tokens, so columns 4 to 7 hold the second half of each
  /// slab. That halves the loads of activations, and gives two independent chains of sums.
  template <int Cols>
  PACKDOT_DEVICE void multiply(float (&sums)[2][4], const std::byte* stage, int col,
                               const std::byte* x) const {
    constexpr auto mma = Decode::kUsesF16 ? mma_f16 : mma_bf16;
    TileReader<Id, Cols> tile(stage, stage + kGroupsAt, stage + kSupersAt, args_.weights, col);
#pragma unroll
    for (int k = 0; k < Cols; k += kSlab) {
      uint32_t b[4];
      load_matrices(b, x + 2 * (col + k));
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        uint32_t a[4];
        tile.read(a, k + 16 * step);
        mma(sums[step / 2], a, b[step % 2 * 2], b[step % 2 * 2 + 1]);
      }
    }
  }

  PACKDOT_DEVICE void multiply_tiles() const {
    const int cols = args_.weights.cols;
    const int own = warp_ * kWarpCols;
    const std::byte* x =
        token(min(lane() % 4, args_.tokens - 1)) + lane() / 4 % 2 * kSlab + lane() / 8 * 16;
    stage_tokens();
    RingCursor at, out;
    for (int tile = blockIdx.x; tile < args_.weights.tile_count(); tile += gridDim.x) {
      float halves[2][4] = {};
#pragma unroll 1
      for (int col = 0; col < cols; col += kCols, at.advance(args_.stages)) {
        header_.ring[at.stage].filled.wait(at.parity);
        if (col + own + kWarpCols <= cols) {
          multiply<kWarpCols>(halves, stage(at.stage), own, x + 2 * col);
        } else if constexpr (kWarpCols > kSlab) {
#pragma unroll 1
          for (int k = own; col + k < cols; k += kSlab) {
            multiply<kSlab>(halves, stage(at.stage), k, x + 2 * col);
          }
        }
        header_.ring[at.stage].drained.arrive_as_warp();
      }
      // Lane t has tokens 2 · (t % 2) and the next, for half t / 2, and ends with one of them
      // whole.
      const bool first = lane() % 4 < 2;
      const auto whole = [&](int i) {
        const float other = __shfl_xor_sync(kAllLanes, first ? halves[0][i + 1] : halves[1][i], 2);
        return (first ? halves[0][i] : halves[1][i + 1]) + other;
      };
      const float2 own_sums = {whole(0), whole(2)};
      header_.sums[out.stage].drained.wait(out.parity ^ 1);
      sums(out.stage, warp_)[lane() / 4 * 4 + lane() % 2 * 2 + !first] = own_sums;
      header_.sums[out.stage].filled.arrive_as_warp();
      out.advance(Plan::kWriters);
    }
  }

  /// A lane takes one token of one pair of rows. It loads what it needs before the sums are ready.
  PACKDOT_DEVICE void write_tiles(int writer) const {
    const TiledMatrix& w = args_.weights;
    const Epilogue& e = args_.epilogue;
    const int m = min(lane() % 4, args_.tokens - 1);
    wait_for_operands(args_.turn);
    float factor = e.token_scales ? e.token_scales[m] : 1.0F;
    for (int tile = blockIdx.x + writer * gridDim.x, parity = 0; tile < w.tile_count();
         tile += Plan::kWriters * gridDim.x, parity ^= 1) {
      const int lower = tile * 8 + lane() / 4;
      const bool writes = lower < w.half_rows() && lane() % 4 < args_.tokens;
      const RowPair rows(e, w, lower);
      const float2 residual =
          writes && e.residual ? rows.residual(e, m, e.residual.type) : float2{};

      header_.sums[writer].filled.wait(parity);
      float2 total = {};
      float squares = 0.0F;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        total += sums(writer, warp)[lane()];
        if (args_.norm) squares += header_.squares[m][warp];
      }
      header_.sums[writer].drained.arrive_as_warp();
      if (args_.norm) factor = rsqrtf(__fdividef(squares, static_cast<float>(w.cols)) + args_.eps);
      if (writes) rows.store(e, m, total, factor, residual);
    }
  }

  const MatvecArgs& args_;
  std::byte* shared_;
  Header& header_;
  int warp_ = warp_index();
};

template <SchemeId Id>
__global__ void __launch_bounds__(MatvecBlock<Id>::kThreads, 2)
    matvec(const __grid_constant__ MatvecArgs args) {
  extern __shared__ __align__(1024) std::byte shared[];
  MatvecBlock<Id>(args, held(shared)).run();
}

}  // namespace packdot::cuda
