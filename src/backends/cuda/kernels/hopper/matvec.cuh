// The product for up to 16 tokens, where the aim is never to let memory idle.
//
// One block runs on each multiprocessor and takes whole tiles in turn. Unless the activations need
// more, it fills half of the multiprocessor, so the next kernel's block is already there, with its
// ring full of weights, when this one ends. One warp copies, most multiply, and two add up their
// sums and write the outputs. The overlap is programmatic dependent launch.
//
//   1 warp: TMA    | tile 0 | tile 1 | ...        starts before the kernel before has ended
//                       v filled   ^ drained      a ring of up to 24 stages
//   8 or 16 warps  ..wait..| stage x | decode and mma, each its own columns (split-K) |
//                                                     v named barrier   ^ taken
//   2 writers      ..wait..                           | add in order, epilogue, store |
#pragma once

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/hopper/matvec.h"
#include "backends/cuda/kernels/hopper/ptx.cuh"
#include "backends/cuda/kernels/tile_reader.cuh"
#include "backends/cuda/kernels/turn.cuh"

namespace packdot::cuda {

template <SchemeId Id, int Tokens>
class MatvecBlock {
  using Decode = Decoder<Id>;
  using Plan = MatvecPlan;
  static constexpr Plan plan() { return {scheme_of(Id), Tokens}; }

  static constexpr bool kTakesF32 = Tokens <= MatvecArgs::kRawTokens;
  /// With more tokens, reading them in the order of the points would conflict in the banks.
  static constexpr LaneOrder kOrder =
      scheme_of(Id).has_grid() && Tokens == 4 ? LaneOrder::Points : LaneOrder::Mma;
  /// The four lanes that hold a pair of rows divide the tokens.
  static constexpr int kOwn = Tokens / 4;
  static constexpr int kWarps = plan().warps;
  static constexpr int kGridAt = plan().grid_at();
  static constexpr int kGridBytes = plan().grid_bytes;
  static constexpr int kRingAt = plan().ring_at();
  static constexpr int kWarpCols = plan().warp_cols;
  static constexpr int kCols = plan().stage.cols;
  static constexpr int kGroupsAt = plan().stage.code_bytes;
  static constexpr int kSupersAt = plan().stage.supers_at();
  static constexpr int kStageBytes = plan().stage.bytes();

  /// The threads at a hand-over of sums.
  static constexpr int kMeeting = (kWarps + 1) * kWarp;

  struct Header {
    StageBarriers ring[Plan::kMostStages];
    Barrier taken[Plan::kWriters];  ///< the sums that were handed to each
    Barrier staged;
    Barrier grid;
    float squares[MatvecArgs::kRawTokens][kWarps];
  };
  static_assert(sizeof(Header) <= Plan::kSumsAt && Plan::kWriters == 2);

 public:
  static constexpr int kThreads = plan().threads();

  PACKDOT_DEVICE MatvecBlock(const MatvecArgs& args, std::byte* shared)
      : args_(args), shared_(shared), header_(*reinterpret_cast<Header*>(shared)) {}

  PACKDOT_DEVICE void run() {
    begin_turn(args_.turn);
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < args_.stages; ++stage) header_.ring[stage].init(1, kWarps);
      for (Barrier& taken : header_.taken) taken.init(kWarp);
      header_.staged.init(1);
      if constexpr (kGridBytes > 0) header_.grid.init(1);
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
  /// A lane's sums for its token `i`: the lower row and the upper.
  PACKDOT_DEVICE float2& partial(int writer, int warp, int i) const {
    auto* all = reinterpret_cast<float2*>(shared_ + Plan::kSumsAt);
    return all[((writer * kWarps + warp) * kOwn + i) * kWarp + lane()];
  }
  static PACKDOT_DEVICE int own_token(int i) {
    const int t = lane() % 4;
    return Tokens == 4 ? t % 2 * 2 + t / 2 : i / 2 * 8 + 2 * t + i % 2;
  }

  /// Weights depend on no earlier kernel, so this never waits for one.
  PACKDOT_DEVICE void copy_tiles() const {
    const TiledMatrix& w = args_.weights;
    const int shift = Decode::group_shift(w);
    if constexpr (kGridBytes > 0) {
      header_.grid.arrive_expecting(kGridBytes);
      copy_bytes(shared_ + kGridAt, global_grid<Id>(), kGridBytes, header_.grid);
    }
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
  /// columns that it multiplies in its first tile.
  PACKDOT_DEVICE int staged_col(int round) const {
    const int own = 8 * (round * kWarp + lane());
    return own / kWarpCols * kCols + warp_ * kWarpCols + own % kWarpCols;
  }

  /// Blocks start at different tokens, or all would ask the same part of L2 at once.
  PACKDOT_DEVICE void copy_tokens() const {
    const int bytes = 2 * args_.weights.cols;
    if (threadIdx.x == 0) header_.staged.arrive_expecting(args_.tokens * bytes);
    if (threadIdx.x < args_.tokens) {
      const int m = (threadIdx.x + blockIdx.x) % args_.tokens;
      copy_bytes(token(m), args_.x.row(m), bytes, header_.staged);
    }
    header_.staged.wait(0);
  }

  /// Has the loads of `Together` tokens and `Rounds`
  /// rounds in flight. The norm's other factor is the same for a whole token, so it waits for the
  /// outputs.
  template <int Together, int Rounds>
  PACKDOT_DEVICE void round_tokens() const {
    const int cols = args_.weights.cols;
    for (int first = 0; first < args_.tokens; first += Together) {
      // Past the last token it is done again. A branch would hold back the loads.
      const auto m = [&](int i) { return min(first + i, args_.tokens - 1); };
      float squares[Together] = {};
      for (int round = 0; staged_col(round) < cols; round += Rounds) {
        Floats<8> x[Rounds][Together], weight[Rounds];
#pragma unroll
        for (int r = 0; r < Rounds; ++r) {
          const int col = min(staged_col(round + r), cols - 8);
#pragma unroll
          for (int i = 0; i < Together; ++i)
            x[r][i] = load_aligned<8>(args_.x.row(m(i)) + 4 * col, DType::F32);
          weight[r] =
              args_.norm ? load_aligned<8>(args_.norm + col, DType::F32) : Floats<8>::all(1);
        }
#pragma unroll
        for (int each = 0; each < Rounds * Together; ++each) {
          const int r = each / Together, i = each % Together, col = staged_col(round + r);
          float own = 0.0F;
#pragma unroll
          for (int j = 0; j < 8; ++j) {
            own = fmaf(x[r][i].v[j], x[r][i].v[j], own);
            x[r][i].v[j] *= weight[r].v[j];
          }
          squares[i] += col < cols ? own : 0.0F;
          if (col < cols) store_aligned(token(m(i)) + 2 * col, DType::BF16, x[r][i]);
        }
      }
#pragma unroll
      for (int i = 0; i < Together; ++i) {
        const float total = reduce_lanes(squares[i], Sum());
        if (lane() == 0) header_.squares[m(i)][warp_] = total;
      }
    }
  }

  /// If a tile's last stage has columns for only some warps, all move on by that many columns for
  /// the next tile, so that they take turns at it.
  PACKDOT_DEVICE int turn() const {
    return (args_.weights.cols + kWarpCols - 1) / kWarpCols % kWarps * kWarpCols;
  }

  PACKDOT_DEVICE void stage_tokens() const {
    if (args_.norm) {
      const int first = 32 * (blockIdx.x * kWarps * kWarp + threadIdx.x);
      if (first < args_.weights.cols) prefetch_to_l2(args_.norm + first);
    }
    wait_for_operands(args_.turn);
    if (kTakesF32 && args_.x.type == DType::F32) {
      constexpr int kRounds = 16 / kWarps;
      args_.tokens == 1 ? round_tokens<1, kRounds>() : round_tokens<2 * kRounds, 1>();
      turn() == 0 ? __syncwarp() : sync_named<kWarps * kWarp, 3>();
    } else {
      copy_tokens();
    }
  }

  /// There are always two independent chains of sums. 16 tokens have one for each eight. Fewer have
  /// one for each half of a slab, and four tokens fill the MMA's columns with both halves at once,
  /// which saves a load.
  template <int Cols>
  PACKDOT_DEVICE void multiply(float (&chains)[2][4], const std::byte* stage, int col,
                               const std::byte* const (&x)[2], int first) const {
    constexpr auto mma = Decode::kUsesF16 ? mma_f16 : mma_bf16;
    TileReader<Id, Cols, kOrder> tile(stage, stage + kGroupsAt, stage + kSupersAt, args_.weights,
                                      col, shared_ + kGridAt);
    uint32_t b[2][4];
#pragma unroll
    for (int k = 0; k < Cols; k += 16) {
      const int half = k / 32 % 2, step = k / 16 % 2 * 2;
      const int at = 2 * (first + col + k);
      if constexpr (kOrder == LaneOrder::Points) {
        if (k % kSlab == 0) load_for_points<Id>(b[0], x[0] + at);
      } else if (k % (Tokens == 4 ? kSlab : 32) == 0) {
        load_matrices(b[0], x[0] + at);
      }
      if (k % 32 == 0 && Tokens == 16) load_matrices(b[1], x[1] + at);
      uint32_t a[4];
      tile.read(a, k);
      mma(chains[Tokens == 16 ? 0 : half], a, b[0][step], b[0][step + 1]);
      if (Tokens == 16) mma(chains[1], a, b[1][step], b[1][step + 1]);
    }
  }

  /// One row's sum for a lane's token `i`. `at` is 0 for the lower row and 2 for the upper.
  static PACKDOT_DEVICE float own_sum(const float (&chains)[2][4], int i, int at) {
    if (Tokens == 16) return chains[i / 2][at + i % 2];
    if (Tokens == 8) return chains[0][at + i] + chains[1][at + i];
    const bool first = lane() % 4 < 2;
    const float other = __shfl_xor_sync(kAllLanes, first ? chains[0][at + 1] : chains[1][at], 2);
    return (first ? chains[0][at] : chains[1][at + 1]) + other;
  }

  PACKDOT_DEVICE void multiply_tiles() const {
    const int cols = args_.weights.cols;
    int own = warp_ * kWarpCols;
    // Columns with no token of their own repeat the last one, and their sums are dropped.
    const int column = kOrder == LaneOrder::Points ? lane() / 4 : lane() % 8;
    const auto row_of = [&](int m) {
      return token(min(m, args_.tokens - 1)) + (kOrder == LaneOrder::Points ? 0 : lane() / 8 * 16);
    };
    const std::byte* const x[2] = {
        Tokens == 4 ? row_of(column % 4) + column / 4 * kSlab : row_of(column), row_of(8 + column)};
    stage_tokens();
    if constexpr (kGridBytes > 0) header_.grid.wait(0);
    RingCursor at, out;
    for (int tile = blockIdx.x; tile < args_.weights.tile_count(); tile += gridDim.x) {
      float chains[2][4] = {};
#pragma unroll 1
      for (int col = 0; col < cols; col += kCols, at.advance(args_.stages)) {
        header_.ring[at.stage].filled.wait(at.parity);
        if (col + own + kWarpCols <= cols) {
          multiply<kWarpCols>(chains, stage(at.stage), own, x, col);
        } else if constexpr (kWarpCols > kSlab) {
#pragma unroll 1
          for (int k = own; col + k < cols; k += kSlab) {
            multiply<kSlab>(chains, stage(at.stage), k, x, col);
          }
        }
        header_.ring[at.stage].drained.arrive();
      }
      own = (own + turn()) & (kCols - 1);
      header_.taken[out.stage].wait(out.parity ^ 1);
#pragma unroll
      for (int i = 0; i < kOwn; ++i)
        partial(out.stage, warp_, i) = {own_sum(chains, i, 0), own_sum(chains, i, 2)};
      out.stage == 0 ? arrive_named<kMeeting, 1>() : arrive_named<kMeeting, 2>();
      out.advance(Plan::kWriters);
    }
  }

  /// Loads what the outputs need before the sums are ready.
  PACKDOT_DEVICE void write_tiles(int writer) const {
    const TiledMatrix& w = args_.weights;
    const Epilogue& e = args_.epilogue;
    const auto for_each_token = [&](auto body) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (own_token(i) < args_.tokens) body(i, own_token(i));
      }
    };
    wait_for_operands(args_.turn);
    float factors[kOwn];
    for_each_token([&](int i, int m) { factors[i] = e.token_scales ? e.token_scales[m] : 1.0F; });
    for (int tile = blockIdx.x + writer * gridDim.x; tile < w.tile_count();
         tile += Plan::kWriters * gridDim.x) {
      const int lower = tile * 8 + lane() / 4;
      const RowPair rows(e, w, lower);
      float2 residuals[kOwn] = {}, totals[kOwn] = {};
      if (e.residual && lower < w.half_rows()) {
        for_each_token([&](int i, int m) { residuals[i] = rows.residual(e, m, e.residual.type); });
      }

      writer == 0 ? sync_named<kMeeting, 1>() : sync_named<kMeeting, 2>();
#pragma unroll
      for (int i = 0; i < kWarps * kOwn; ++i)
        totals[i % kOwn] += partial(writer, i / kOwn, i % kOwn);
      if (kTakesF32 && args_.norm) factors[0] = inverse_rms(min(own_token(0), args_.tokens - 1));
      header_.taken[writer].arrive();
      if (lower >= w.half_rows()) continue;
      for_each_token([&](int i, int m) { rows.store(e, m, totals[i], factors[i], residuals[i]); });
    }
  }

  PACKDOT_DEVICE float inverse_rms(int m) const {
    float squares = 0.0F;
    for (const float own : header_.squares[m]) squares += own;
    return rsqrtf(__fdividef(squares, static_cast<float>(args_.weights.cols)) + args_.eps);
  }

  const MatvecArgs& args_;
  std::byte* shared_;
  Header& header_;
  int warp_ = warp_index();
};

template <SchemeId Id, int Tokens>
__global__ void __launch_bounds__(MatvecBlock<Id, Tokens>::kThreads, Tokens == 16 ? 1 : 2)
    matvec(const __grid_constant__ MatvecArgs args) {
  extern __shared__ __align__(1024) std::byte shared[];
  MatvecBlock<Id, Tokens>(args, held(shared)).run();
}

}  // namespace packdot::cuda
