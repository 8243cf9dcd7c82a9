// The product for many tokens: a warp-specialised pipeline in which TMA brings packed tiles and
// activations into a ring, and two warpgroups decode the tiles into registers while their earlier
// wgmmas still run.
//
//   warp 8  --TMA: codes, groups, supers-->  +---------+  filled   +-- warpgroups 0 and 1 ------+
//                                            | ring of |---------->| decode batch n + 1         |
//   warp 9  --TMA: tokens----------------->  | stages  |<----------| wgmma  batch n             |
//            (waits for the kernel before)   +---------+  drained  +-------------+--------------+
//                                                                                v
//                                         outputs: by TMA, from registers, or across the cluster
//
// Blocks are persistent, so the ring already fills for the next job while this one is written.
// Where jobs are too few, the blocks of a cluster divide a job's K (split-K). Where they are many,
// a pair of blocks multicasts its tokens. In a `Grouped` product, a job's tokens are a run of one
// expert.
#pragma once

#include "backends/cuda/kernels/hopper/gemm_outputs.cuh"
#include "backends/cuda/kernels/hopper/wgmma.cuh"
#include "backends/cuda/kernels/tile_reader.cuh"
#include "backends/cuda/kernels/turn.cuh"

namespace packdot::cuda {

template <SchemeId Id, int ShapeIndex, bool Grouped>
class GemmBlock {
  using Decode = Decoder<Id>;
  static constexpr GemmPlan plan() { return {Id, kGemmShapes[ShapeIndex]}; }

  static constexpr Product kProduct = gemm_operand_of(Id) == Operand::Bytes  ? Product::Int8
                                      : gemm_operand_of(Id) == Operand::E4m3 ? Product::E4m3
                                      : Decode::kUsesF16                     ? Product::F16
                                                                             : Product::Bf16;
  static constexpr int kTokens = plan().shape.tokens;
  static constexpr int kTiles = plan().shape.tiles();
  static constexpr int kWarpTiles = plan().shape.warp_tiles;
  static constexpr bool kStoresInBulk = plan().shape.stores_in_bulk();
  static constexpr int kStages = plan().stages;
  static constexpr int kCols = plan().tile.cols;
  static constexpr int kPanelCols = plan().panel_cols;
  static constexpr int kCodeBytes = plan().tile.code_bytes;
  static constexpr int kSuperBytes = plan().tile.super_bytes;
  static constexpr int kGroupsAt = kTiles * kCodeBytes;
  static constexpr int kSupersAt = kTiles * plan().tile.supers_at();
  static constexpr int kTokenBytes = plan().token_bytes();
  static constexpr int kWeightBytes = plan().weight_bytes();
  static constexpr int kWeightsAt = plan().weights_at();
  static constexpr int kBoxesAt = plan().boxes_at();
  static constexpr int kBoxesBytes = plan().boxes_bytes;
  static constexpr int kScalesAt = plan().scales_at();
  static constexpr int kBarriersAt = plan().barriers_at();
  /// A *step* is the K of one product. A *batch* of them is decoded while the one before runs. With
  /// more than two batches in a stage, ptxas would run the products one by one.
  static constexpr int kStepCols = kPanelCols / 4;
  static constexpr int kSteps = kCols / kStepCols;
  static constexpr int kBatch = kSteps / 2;
  static_assert(kStages >= 2 && plan().shape.inbox_bytes(1) <= kScalesAt);

  using Sums = SumOf<kProduct>[kWarpTiles][kTokens / 2];

 public:
  static constexpr int kThreads = plan().shape.threads();
  static constexpr int kResident = plan().shape.resident;

  PACKDOT_DEVICE GemmBlock(const GemmArgs& args, std::byte* shared)
      : args_(args), shared_(shared), rank_(blockIdx.x % splits()) {
    const int stages = (args.weights.cols + kCols - 1) / kCols;
    first_col_ = stages * rank_ / splits() * kCols;
    end_col_ = stages * (rank_ + 1) / splits() * kCols;
  }

  PACKDOT_DEVICE void run() {
    begin_turn(args_.turn);
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < kStages; ++stage)
        barriers(stage).init(2, GemmShape::kWarps, paired() ? GemmShape::kWarps : 0);
      delivered().init(1);
    }
    publish_barriers();
    if (paired()) meet_cluster();
    if (warp_ >= GemmShape::kWarps) {
      if constexpr (kResident == 1) release_registers<24>();
      if (threadIdx.x == GemmShape::kWarps * kWarp) copy_weights();
      if (threadIdx.x == (GemmShape::kWarps + 1) * kWarp) copy_tokens();
    } else {
      if constexpr (kResident == 1) claim_registers<240>();
      wait_for_operands(args_.turn);
      compute();
      if (paired()) meet_cluster();  // the other block may still arrive at this one's barriers
      if (blockIdx.x == 0) end_turn(args_.turn);
    }
  }

 private:
  PACKDOT_DEVICE StageBarriers& barriers(int stage) const {
    return reinterpret_cast<StageBarriers*>(shared_ + kBarriersAt)[stage];
  }
  PACKDOT_DEVICE Barrier& delivered() const { return barriers(kStages).filled; }
  PACKDOT_DEVICE std::byte* staged_tokens(int stage) const { return shared_ + stage * kTokenBytes; }
  PACKDOT_DEVICE std::byte* staged_weights(int stage) const {
    return shared_ + kWeightsAt + stage * kWeightBytes;
  }
  PACKDOT_DEVICE int group_bytes() const {
    return max(kCols >> Decode::group_shift(args_.weights), 1) * Decode::kGroupBytes;
  }

  PACKDOT_DEVICE int splits() const { return Grouped ? 1 : args_.splits; }
  PACKDOT_DEVICE bool paired() const { return !Grouped && kStoresInBulk && args_.paired; }
  PACKDOT_DEVICE int place_in_pair() const { return paired() ? blockIdx.x % 2 : 0; }

  PACKDOT_DEVICE GemmJobs jobs() const { return {args_, kTokens, kTiles, paired()}; }
  PACKDOT_DEVICE int first_job() const { return blockIdx.x / args_.splits; }

  /// The load bypasses L1, since it may come before the wait.
  PACKDOT_DEVICE ExpertRun run_of(int job) const {
    const int index = job / jobs().row_blocks();
    if (index >= args_.runs.most) return {};
    const int2 run = __ldcg(reinterpret_cast<const int2*>(args_.runs.list + index));
    return {run.x, static_cast<int16_t>(run.y), static_cast<int16_t>(run.y >> 16)};
  }

  template <class Body>
  PACKDOT_DEVICE void for_each_job(Body body) const {
    if constexpr (Grouped) {
      ExpertRun next = run_of(blockIdx.x);
#pragma unroll 1
      for (int i = blockIdx.x; next.tokens > 0; i += gridDim.x) {
        const ExpertRun run = next;
        next = run_of(i + gridDim.x);
        body(GemmJob{i % jobs().row_blocks() * kTiles, run.first_token, run.tokens, run.expert});
      }
    } else {
#pragma unroll 1
      for (int i = first_job(); i < jobs().count(); i += gridDim.x) body(jobs()[i]);
    }
  }

  template <class Copy>
  PACKDOT_DEVICE void fill_stages(Copy copy) const {
    RingCursor at;
    for_each_job([&](const GemmJob& job) {
#pragma unroll 1
      for (int col = first_col_; col < end_col_; col += kCols, at.advance(kStages)) {
        auto& [filled, drained] = barriers(at.stage);
        drained.wait(at.parity ^ 1);
        copy(job, col, at.stage, filled);
      }
    });
  }

  /// Calls `body(place in a stage, map, first element)` for each run of the weights at `col`.
  template <class Body>
  PACKDOT_DEVICE void for_each_run(int col, Body body) const {
    body(0, args_.codes, col / kSlab * (Decode::kSlabBytes / 8));
    if constexpr (Decode::kGroupBytes > 0) {
      body(kGroupsAt, args_.groups,
           (col >> Decode::group_shift(args_.weights)) * (Decode::kGroupBytes / 8));
    }
    if constexpr (Decode::kSuperGroupBytes > 0)
      body(kSupersAt, args_.supers, col / kSuperGroup * (Decode::kSuperGroupBytes / 8));
  }

  /// Weights depend on no earlier kernel, so this waits for one only to learn the experts.
  PACKDOT_DEVICE void copy_weights() const {
    if (Grouped && args_.turn == Turn::Leads) wait_for_previous_kernel();
    const int bytes = kTiles * (kCodeBytes + group_bytes() + kSuperBytes);
    fill_stages([&](const GemmJob& job, int col, int stage, Barrier& filled) {
      filled.arrive_expecting(bytes);
      for_each_run(col, [&](int place, const CUtensorMap& run, int first) {
        std::byte* to = staged_weights(stage) + place;
        if constexpr (Grouped) {
          // Only long runs often have another of the same expert.
          kStoresInBulk ? copy_box(to, run, first, job.first_tile, job.expert, filled)
                        : stream_box(to, run, first, job.first_tile, job.expert, filled);
        } else {
          args_.reads_once ? stream_box(to, run, first, job.first_tile, filled)
                           : copy_box(to, run, first, job.first_tile, filled);
        }
      });
    });
  }

  PACKDOT_DEVICE void copy_panel(std::byte* to, const CUtensorMap& map, int col, int token,
                                 Barrier& filled) const {
    if (const auto [width, channels] = args_.windows;
        !Grouped && Id == SchemeId::BF16 && width > 0) {
      // Columns past the last tap become channels past the last, which read as zeros.
      const int tap = min(col / channels, 8);
      copy_tap(to, map,
               {col - tap * channels,
                {token % width - 1, token / width - 1},
                make_ushort2(tap % 3, tap / 3)},
               paired(), filled);
    } else if (paired()) {
      copy_box_to_pair(to, map, col, token, filled);
    } else {
      copy_box(to, map, col, token, filled);
    }
  }

  PACKDOT_DEVICE void copy_tokens() const {
    const int share = kTokens >> paired();
    const int first = place_in_pair() * share;
    prefetch_map(args_.x[args_.tokens < share]);
    wait_for_operands(args_.turn);
    fill_stages([&](const GemmJob& job, int col, int stage, Barrier& filled) {
      const int tokens = !Grouped ? job.tokens : job.tokens > kTokens / 2 ? kTokens : kTokens / 2;
      filled.arrive_expecting(tokens * (kTokenBytes / kTokens));
      if (tokens <= first) return;
#pragma unroll
      for (int panel = 0; panel < kCols / kPanelCols; ++panel) {
        copy_panel(staged_tokens(stage) + (panel * kTokens + first) * kPanelBytes,
                   args_.x[tokens - first < share], col + panel * kPanelCols,
                   job.first_token + first, filled);
      }
    });
  }

  PACKDOT_DEVICE void release(int stage) const {
    barriers(stage).drained.arrive();
    if constexpr (kStoresInBulk) {
      barriers(stage).drained.arrive_in(~blockIdx.x % 2, paired() && threadIdx.x % kWarp == 0);
    }
  }

  /// Starts a batch of products, as wide as GemmShape::width_for(tokens).
  template <int Width = kTokens>
  static PACKDOT_DEVICE void start_batch(Sums& sums, const uint32_t (&a)[kBatch][kWarpTiles][4],
                                         const SharedOperand& x, int first, int tokens) {
    constexpr int kNarrower = Grouped ? 0 : plan().shape.width_below(Width);
    if constexpr (kNarrower > 0) {
      if (tokens <= kNarrower) return start_batch<kNarrower>(sums, a, x, first, tokens);
    }
    begin_products();
#pragma unroll
    for (int i = 0; i < kBatch * kWarpTiles; ++i) {
      const int step = first + i / kWarpTiles, t = i % kWarpTiles;
      wgmma<kProduct>(first_sums<Width>(sums[t]), a[step - first][t],
                      x.at(step / 4 * kTokens * kPanelBytes + step % 4 * 32));
    }
    commit_products();
  }

  PACKDOT_DEVICE void multiply(Sums& sums, RingCursor& at, int tokens) const {
#pragma unroll
    for (int i = 0; i < kWarpTiles * kTokens / 2; ++i) sums[i % kWarpTiles][i / kWarpTiles] = 0;
    pin(sums);
    int previous = -1;
#pragma unroll 1
    for (int col = first_col_; col < end_col_; col += kCols, at.advance(kStages)) {
      const std::byte* weights = staged_weights(at.stage);
      const SharedOperand x(staged_tokens(at.stage));
      TileReader<Id, kCols> tiles[kWarpTiles];
#pragma unroll
      for (int t = 0; t < kWarpTiles; ++t) {
        const int tile = tile_of<kWarpTiles>(warp_, t);
        tiles[t] = {weights + tile * kCodeBytes, weights + kGroupsAt + tile * group_bytes(),
                    weights + kSupersAt + tile * kSuperBytes, args_.weights};
      }
      barriers(at.stage).filled.wait(at.parity);
#pragma unroll
      for (int first = 0; first < kSteps; first += kBatch) {
        uint32_t a[kBatch][kWarpTiles][4];
#pragma unroll
        for (int i = 0; i < kBatch * kWarpTiles; ++i) {
          const int step = i / kWarpTiles, t = i % kWarpTiles;
          if constexpr (kProduct == Product::Int8 || kProduct == Product::E4m3) {
            tiles[t].read_bytes(a[step][t], (first + step) * kStepCols);
          } else {
            tiles[t].read(a[step][t], (first + step) * kStepCols);
          }
        }
        pin(a);
        start_batch(sums, a, x, first, tokens);
        wait_for_products<1>();
        if (first == 0 && previous >= 0) release(previous);
      }
      previous = at.stage;
    }
    wait_for_products<0>();
    pin(sums);
    release(previous);
  }

  PACKDOT_DEVICE void compute() const {
    RingCursor at;
    Sums sums;
    if constexpr (kStoresInBulk) {
      if (Grouped || args_.in_bulk) {
        using Outputs = BulkOutputs<kTokens, kWarpTiles>;
        for_each_job([&](const GemmJob& job) {
          const Outputs outputs(args_, job, warp_);
          multiply(sums, at, job.tokens);
          outputs.write(sums, shared_ + kBoxesAt + warp_ / 4 * kBoxesBytes, kBoxesBytes,
                        reinterpret_cast<float*>(shared_ + kScalesAt) + warp_ / 4 * kTokens);
        });
        return Outputs::drain();
      }
    }
    if constexpr (!Grouped) {
      const GemmJob job = jobs()[first_job()];
      multiply(sums, at, job.tokens);
      exchange_and_write<kTokens>(args_, job, warp_, rank_, sums,
                                  reinterpret_cast<float4*>(shared_), delivered());
    } else if constexpr (!kStoresInBulk) {
      for_each_job([&](const GemmJob& job) {
        const DirectOutputs<kTokens> outputs(args_, job, warp_);
        multiply(sums, at, job.tokens);
        outputs.write(sums);
      });
    }
  }

  const GemmArgs& args_;
  std::byte* shared_;
  int warp_ = warp_index();
  int rank_;
  int first_col_;
  int end_col_;
};

template <SchemeId Id, int ShapeIndex, bool Grouped>
__global__ void __launch_bounds__(GemmBlock<Id, ShapeIndex, Grouped>::kThreads,
                                  GemmBlock<Id, ShapeIndex, Grouped>::kResident)
    gemm(const __grid_constant__ GemmArgs args) {
  extern __shared__ __align__(1024) std::byte shared[];
  GemmBlock<Id, ShapeIndex, Grouped>(args, held(shared)).run();
}

}  // namespace packdot::cuda
