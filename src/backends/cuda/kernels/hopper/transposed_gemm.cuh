// TransposedLinear on Hopper. A warp's fragments of the layout cannot feed wgmma here as they do in
// gemm, since the sums run across them. But wgmma transposes an operand that lies in shared memory.
// So one warpgroup decodes weights into a ring, each once for 256 tokens, and two multiply.
//
//   +-- warpgroup 2 -------------------+         +---------+  filled   +-- warpgroups 0 and 1 --+
//   | TMA: packed tiles, a stage ahead |         | ring of |---------->| wgmma on a slab each   |
//   | decode them into registers       |-------->| slots   |<----------| outputs from registers |
//   | stmatrix; TMA: tokens            |         +---------+  drained  +------------------------+
//   +----------------------------------+
//
// Blocks are persistent, so the ring already fills for the next job while this one is written. The
// two blocks of a cluster have the same tokens, and each copies half of them to both.
#pragma once

#include "backends/cuda/kernels/hopper/panels.cuh"
#include "backends/cuda/kernels/hopper/transposed_gemm.h"
#include "backends/cuda/kernels/hopper/wgmma.cuh"
#include "backends/cuda/kernels/tile_reader.cuh"
#include "backends/cuda/kernels/transposed_outputs.cuh"

namespace packdot::cuda {

template <SchemeId Id>
class TransposedGemmBlock {
  using Plan = TransposedGemmPlan;
  using Decode = Decoder<Id>;
  using Weights = PanelRows<Plan::kRows>;

  static constexpr int kCols = TransposedShape::kCols;
  static constexpr int kTokens = Plan::kShape.tokens;
  static constexpr int kTiles = Plan::kShape.stage_tiles;
  static constexpr int kMultiplyingWarps = 8;
  static constexpr int kDecodingWarps = 4;
  static constexpr int kWarpTiles = kTiles / kDecodingWarps;
  static constexpr int kTileBytes = Plan(Id).tile.bytes();
  static constexpr int kCodeBytes = Plan(Id).tile.code_bytes;
  static constexpr int kSupersAt = Plan(Id).tile.supers_at();
  static constexpr int kBarriersAt = Plan(Id).barriers_at();

  struct Barriers {
    StageBarriers slots[Plan::kSlots];
    Barrier tiles[kDecodingWarps];  ///< each warp copies its own
  };
  static_assert(sizeof(Barriers) <= Plan::kBarrierBytes);

  /// A warp's tiles, as TileReader yields them.
  using Decoded = uint32_t[kWarpTiles][kCols / 16][4];

 public:
  PACKDOT_DEVICE TransposedGemmBlock(const TransposedGemmArgs& args, std::byte* shared)
      : x_(args.x), args_(args.product), shared_(shared) {}

  PACKDOT_DEVICE void run() const {
    start_next_kernel();
    if (threadIdx.x == 0) {
      for (StageBarriers& slot : barriers().slots)
        slot.init(kDecodingWarps * kWarp + 1, kMultiplyingWarps, kMultiplyingWarps);
      for (Barrier& own : barriers().tiles) own.init(1);
    }
    publish_barriers();
    meet_cluster();
    if (warp_ >= kMultiplyingWarps) return produce(warp_ - kMultiplyingWarps);
    wait_for_previous_kernel();
    consume();
    meet_cluster();  // the other block may still arrive at this one's barriers
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  PACKDOT_DEVICE Barriers& barriers() const {
    return *reinterpret_cast<Barriers*>(shared_ + kBarriersAt);
  }
  PACKDOT_DEVICE std::byte* slot_tokens(int slot) const {
    return shared_ + slot * Plan::kSlotBytes;
  }
  PACKDOT_DEVICE std::byte* slot_weights(int slot) const {
    return slot_tokens(slot) + Plan::kTokenBytes;
  }
  PACKDOT_DEVICE std::byte* staged_tile(int warp, int t) const {
    return shared_ + Plan::kTilesAt + (warp * kWarpTiles + t) * kTileBytes;
  }

  template <class Body>
  PACKDOT_DEVICE void for_each_job(Body body) const {
    constexpr TransposedShape kShape = Plan::kShape;
    const TransposedJobs jobs(args_, kShape);
#pragma unroll 1
    for (int i = blockIdx.x; i < jobs.count(); i += gridDim.x) body(jobs[i]);
  }

  /// Past the last column, what was there before stays, and its sums are dropped. Tiles past the
  /// last repeat that one, and meet zeros.
  PACKDOT_DEVICE void request_tiles(int warp, int first_tile, int col) const {
    const TiledMatrix& w = args_.weights;
    const int shift = Decode::group_shift(w);
    const int codes = col / kSlab * Decode::kSlabBytes;
    const int groups = w.groups_at + (col >> shift) * Decode::kGroupBytes;
    const int supers = w.supers_at + col / kSuperGroup * Decode::kSuperGroupBytes;
    const int code_bytes = min(kCodeBytes, w.groups_at - codes);
    const int group_bytes = min(max(kCols >> shift, 1) * Decode::kGroupBytes, w.supers_at - groups);
    Barrier& arrived = barriers().tiles[warp];
    if (!elect_one()) return;
    arrived.arrive_expecting(kWarpTiles * (code_bytes + group_bytes + Decode::kSuperGroupBytes));
#pragma unroll
    for (int t = 0; t < kWarpTiles; ++t) {
      const std::byte* from = w.tile(min(first_tile + warp * kWarpTiles + t, w.tile_count() - 1));
      std::byte* to = staged_tile(warp, t);
      copy_bytes(to, from + codes, code_bytes, arrived);
      if constexpr (Decode::kGroupBytes > 0)
        copy_bytes(to + kCodeBytes, from + groups, group_bytes, arrived);
      if constexpr (Decode::kSuperGroupBytes > 0)
        copy_bytes(to + kSupersAt, from + supers, Decode::kSuperGroupBytes, arrived);
    }
  }

  PACKDOT_DEVICE void decode(Decoded& decoded, int warp) const {
#pragma unroll
    for (int t = 0; t < kWarpTiles; ++t) {
      const std::byte* tile = staged_tile(warp, t);
      TileReader<Id, kCols> reader(tile, tile + kCodeBytes, tile + kSupersAt, args_.weights);
#pragma unroll
      for (int step = 0; step < kCols / 16; ++step) reader.read(decoded[t][step], 16 * step);
    }
    pin(decoded);
  }

  PACKDOT_DEVICE void store_half(std::byte* to, const Decoded& decoded, int warp, int half) const {
#pragma unroll
    for (int i = 0; i < kWarpTiles * kCols / 32; ++i) {
      const int t = i % kWarpTiles, step = i / kWarpTiles * 2;
      const uint32_t(&left)[4] = decoded[t][step], (&right)[4] = decoded[t][step + 1];
      store_matrices(to + Weights::offset((warp * kWarpTiles + t) * 8 + lane() % 8,
                                          16 * step + lane() / 8 * 8),
                     {left[half], left[2 + half], right[half], right[2 + half]});
    }
  }

  /// A stage waits in registers until its slots are free, which makes room for the next one's
  /// packed tiles meanwhile.
  PACKDOT_DEVICE void produce(int warp) const {
    const int own_tokens = blockIdx.x % 2 * (kTokens / 2);
    RingCursor at;
    int parity = 0;
    for_each_job([&](const TransposedJob& job) {
      const int col = job.first_col < args_.weights.cols ? job.first_col : 0;
      request_tiles(warp, job.first_tile, col);
      wait_for_previous_kernel();
#pragma unroll 1
      for (int tile = job.first_tile; tile < job.end_tile; tile += kTiles, parity ^= 1) {
        Decoded decoded;
        barriers().tiles[warp].wait(parity);
        decode(decoded, warp);
        fence_proxy_async();
        __syncwarp();
        if (tile + kTiles < job.end_tile) request_tiles(warp, tile + kTiles, col);
#pragma unroll
        for (int half = 0; half < 2; ++half, at.advance(Plan::kSlots)) {
          auto& [filled, drained] = barriers().slots[at.stage];
          drained.wait(at.parity ^ 1);
          if (warp == 0 && elect_one()) {
            filled.arrive_expecting(Plan::kTokenBytes);
            copy_box_to_pair(slot_tokens(at.stage) + own_tokens * kPanelBytes, x_[half], 8 * tile,
                             job.first_token + own_tokens, filled);
          }
          __syncwarp();
          store_half(slot_weights(at.stage), decoded, warp, half);
          fence_proxy_async();
          filled.arrive();
        }
      }
    });
  }

  PACKDOT_DEVICE void release(int slot) const {
    Barrier& drained = barriers().slots[slot].drained;
    drained.arrive();
    drained.arrive_in(~blockIdx.x % 2, lane() == 0);
  }

  PACKDOT_DEVICE void consume() const {
    RingCursor at;
    for_each_job([&](const TransposedJob& job) {
      float sums[1][kTokens / 2] = {};
      pin(sums);
      int previous = -1;
#pragma unroll 1
      for (int left = (job.end_tile - job.first_tile) / kTiles * 2; left > 0; --left) {
        const SharedOperand weights(slot_weights(at.stage) + warp_ / 4 * Weights::kPanelStride);
        const SharedOperand x(slot_tokens(at.stage));
        barriers().slots[at.stage].filled.wait(at.parity);
        begin_products();
#pragma unroll
        for (int step = 0; step < Plan::kRows / 16; ++step) {
          wgmma_transposed_a<Decode::kUsesF16>(sums[0], weights.at(16 * step * Weights::kPitch),
                                               x.at(32 * step));
        }
        commit_products();
        wait_for_products<1>();
        if (previous >= 0) release(previous);
        previous = at.stage;
        at.advance(Plan::kSlots);
      }
      wait_for_products<0>();
      pin(sums);
      release(previous);
      write_transposed(args_, job, 16 * warp_, 0, sums);
    });
  }

  const CUtensorMap* x_;
  const TransposedArgs& args_;
  std::byte* shared_;
  int warp_ = warp_index();
};

template <SchemeId Id>
__global__ void __launch_bounds__(TransposedGemmPlan::kThreads, 1)
    transposed_gemm(const __grid_constant__ TransposedGemmArgs args) {
  extern __shared__ __align__(1024) std::byte shared[];
  TransposedGemmBlock<Id>(args, held(shared)).run();
}

}  // namespace packdot::cuda
