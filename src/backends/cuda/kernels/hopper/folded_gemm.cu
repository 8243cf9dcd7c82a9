// The product for many tokens on the integer tensor cores, with weights that are folded to int8 and
// activations that have a scale for each group of 128 columns.
//
// Integer sums cannot cross a group, so after each one they are *promoted*: scaled, and added to
// sums in f32. That leaves the warps that multiply no time to decode, so others do it. Unlike in
// gemm the tokens are the MMA's rows, for a lane then needs the scales of only two.
//
//   TMA: packed tiles --> ring --> warpgroups 2, 3: fold a tile each --+
//                                                                      v
//   TMA: tokens and their scales ------------------------------> ring of stages
//                                                                      v
//   warpgroups 0, 1:   | wgmma, first chunk | promote | wgmma, second chunk | promote |
#include <utility>

#include "backends/cuda/fold.h"
#include "backends/cuda/kernels/folded_reader.cuh"
#include "backends/cuda/kernels/hopper/folded_outputs.cuh"
#include "backends/cuda/kernels/hopper/wgmma.cuh"
#include "backends/cuda/kernels/turn.cuh"

namespace packdot::cuda {
namespace {

template <SchemeId Id>
class FoldedBlock {
  using Decode = Decoder<Id>;
  using Plan = FoldedPlan;
  static constexpr Plan plan() { return Plan(Id); }

  static constexpr int kPiece = Plan::kPiece;
  static constexpr int kTokens = Plan::kShape.tokens;
  static constexpr int kTiles = Plan::kShape.tiles();
  static constexpr int kWarps = GemmShape::kWarps;  ///< that multiply, and as many fold
  static constexpr int kCodeBytes = plan().tile.code_bytes;
  static constexpr int kSuperBytes = plan().tile.super_bytes;
  static constexpr int kGroupsAt = kTiles * kCodeBytes;
  static constexpr int kSupersAt = kTiles * plan().tile.supers_at();
  static constexpr int kPackedBytes = plan().packed_bytes();
  static constexpr int kHeaderAt = plan().header_at();

  struct Header {
    alignas(16) float token_scales[Plan::kStages][kTokens];
    alignas(16) FoldedOutputs::RowPairs rows[2];
    StageBarriers stages[Plan::kStages];
    StageBarriers packed[Plan::kPackedStages];
  };
  static_assert(sizeof(Header) <= Plan::kHeaderBytes && plan().shared_bytes() <= kWholeSharedBytes);

 public:
  PACKDOT_DEVICE FoldedBlock(const FoldedGemmArgs& args, std::byte* shared)
      : args_(args),
        gemm_(args.gemm),
        shared_(shared),
        header_(*reinterpret_cast<Header*>(shared + kHeaderAt)) {}

  PACKDOT_DEVICE void run() const {
    begin_turn(gemm_.turn);
    if (threadIdx.x == 0) {
      for (auto& [filled, drained] : header_.stages)
        filled.init(kWarps + 1), drained.init(gemm_.paired ? 2 * kWarps : kWarps);
      for (auto& [filled, drained] : header_.packed) filled.init(1), drained.init(kWarps);
    }
    publish_barriers();
    if (gemm_.paired) meet_cluster();
    if (warp_ >= kWarps) {
      release_registers<48>();
      fold_jobs();
    } else {
      claim_registers<208>();
      wait_for_operands(gemm_.turn);
      multiply_jobs();
      if (gemm_.paired) meet_cluster();  // the other block may still arrive at this one's barriers
      if (blockIdx.x == 0) end_turn(gemm_.turn);
    }
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  PACKDOT_DEVICE std::byte* tokens(int stage) const { return shared_ + stage * Plan::kStageBytes; }
  PACKDOT_DEVICE std::byte* folded(int stage) const {
    return tokens(stage) + kTokens * kPanelBytes;
  }
  PACKDOT_DEVICE std::byte* packed(int stage) const {
    return shared_ + Plan::kPackedAt + stage * kPackedBytes;
  }
  PACKDOT_DEVICE int groups() const {
    return static_cast<unsigned>(gemm_.weights.cols) / kByteGroup;
  }
  /// Of a tile's scales in a stage.
  PACKDOT_DEVICE int group_bytes() const {
    return max(kByteGroup >> Decode::group_shift(gemm_.weights), 1) * Decode::kGroupBytes;
  }
  PACKDOT_DEVICE GemmJobs jobs() const { return {gemm_, args_.job_tokens, kTiles, gemm_.paired}; }

  /// The next packed tiles to be copied, a few groups ahead of those being folded.
  struct Upcoming {
    int job;
    int first_tile = -1;
    int col = 0;
    RingCursor at;
  };

  PACKDOT_DEVICE void copy_packed(Upcoming& next) const {
    if (next.col == 0)
      next.first_tile = next.job < jobs().count() ? jobs()[next.job].first_tile : -1;
    if (next.first_tile < 0) return;
    auto& [filled, drained] = header_.packed[next.at.stage];
    drained.wait(next.at.parity ^ 1);
    if (elect_one()) {
      filled.arrive_expecting(kTiles * (kCodeBytes + group_bytes() + kSuperBytes));
      const auto copy = [&](int to, const CUtensorMap& run, int index, int each) {
        if (each > 0)
          copy_box(packed(next.at.stage) + to, run, index * (each / 8), next.first_tile, filled);
      };
      const unsigned col = next.col;
      copy(0, gemm_.codes, col / kSlab, Decode::kSlabBytes);
      copy(kGroupsAt, gemm_.groups, col >> Decode::group_shift(gemm_.weights), Decode::kGroupBytes);
      copy(kSupersAt, gemm_.supers, col / kSuperGroup, Decode::kSuperGroupBytes);
    }
    next.at.advance(Plan::kPackedStages);
    if ((next.col += kByteGroup) == gemm_.weights.cols) next.col = 0, next.job += gridDim.x;
  }

  PACKDOT_DEVICE void copy_tokens(const GemmJob& job, int group, int stage) const {
    if (!elect_one()) return;
    const int count = job.tokens > kPiece ? kTokens : kPiece;
    Barrier& filled = header_.stages[stage].filled;
    filled.arrive_expecting(count * (kByteGroup + 4));
    const int own = gemm_.paired ? blockIdx.x % 2 * Plan::kChunk : 0;
#pragma unroll 1
    for (int token = own; token < count; token += kPiece) {
      std::byte* to = tokens(stage) + token * kPanelBytes;
      if (gemm_.paired) {
        copy_box_to_pair(to, gemm_.x[0], group * kByteGroup, job.first_token + token, filled);
      } else {
        copy_box(to, gemm_.x[0], group * kByteGroup, job.first_token + token, filled);
      }
    }
    copy_bytes(header_.token_scales[stage],
               args_.scales + group * padded_tokens(gemm_.tokens) + job.first_token, 4 * count,
               filled);
  }

  /// A warp folds a tile. One also copies the packed tiles, which depend on no earlier kernel, and
  /// another the tokens.
  PACKDOT_DEVICE void fold_jobs() const {
    const int tile = warp_ - kWarps;
    const bool copies_packed = tile == 0, copies_tokens = tile == 1;
    Upcoming next = {static_cast<int>(blockIdx.x)};
#pragma unroll 1
    for (int i = 1; copies_packed && i < Plan::kPackedStages; ++i) copy_packed(next);
    if (copies_tokens) prefetch_map(gemm_.x[0]), wait_for_operands(gemm_.turn);
    static_assert(Plan::kPackedStages == Plan::kStages, "one cursor serves both rings");
    RingCursor at;
#pragma unroll 1
    for (int index = blockIdx.x; index < jobs().count(); index += gridDim.x) {
      const GemmJob job = jobs()[index];
      const int own = min(job.first_tile + tile, gemm_.weights.tile_count() - 1);
      const float2 factors =
          __ldg(reinterpret_cast<const float2*>(args_.factors) + own * 8 + lane() / 4);
#pragma unroll 1
      for (int group = 0; group < groups(); ++group, at.advance(Plan::kStages)) {
        const std::byte* from = packed(at.stage);
        header_.packed[at.stage].filled.wait(at.parity);
        const FoldedReader<Id> reader(
            from + tile * kCodeBytes, from + kGroupsAt + tile * group_bytes(),
            from + kSupersAt + tile * kSuperBytes, gemm_.weights, factors);
        header_.stages[at.stage].drained.wait(at.parity ^ 1);
        if (copies_tokens) copy_tokens(job, group, at.stage);
        if (copies_packed) copy_packed(next);
        fold_tile(reader, tile, at.stage);
        fence_proxy_async();
        __syncwarp();
        if (elect_one())
          header_.stages[at.stage].filled.arrive(), header_.packed[at.stage].drained.arrive();
      }
    }
  }

  PACKDOT_DEVICE void fold_tile(const FoldedReader<Id>& reader, int tile, int stage) const {
    std::byte* row = folded(stage) + (tile * kTileRows + lane() % 16) * kPanelBytes;
#pragma unroll
    for (int slab = 0; slab < kByteGroup / kSlab; ++slab) {
      uint32_t bytes[2][4];
      reader.fold(bytes, slab);
#pragma unroll
      for (int step = 0; step < 2; ++step)
        store_matrices(row + (slab * 4 + step * 2 + lane() / 16 ^ lane() % 8) * 16, bytes[step]);
    }
  }

  /// A lane arrives at each block of the cluster.
  PACKDOT_DEVICE void release(int stage) const {
    __syncwarp();
    header_.stages[stage].drained.arrive_in(lane(), lane() <= gemm_.paired);
  }

  /// Calls `meanwhile` while the products run, since it would otherwise keep them waiting.
  template <class Meanwhile>
  PACKDOT_DEVICE void multiply_chunk(float (&sums)[kFoldedRows / 2], int first, int stage,
                                     Meanwhile meanwhile) const {
    const SharedOperand x(tokens(stage) + first * kPanelBytes), w(folded(stage));
    int32_t integers[kFoldedRows / 2];
    begin_products();
#pragma unroll
    for (int k = 0; k < kByteGroup; k += 32) wgmma_int8(integers, x.at(k), w.at(k), k > 0);
    commit_products();
    const float* scales = header_.token_scales[stage] + first + warp_ % 4 * 16 + lane() / 4;
    const float of_tokens[2] = {scales[0], scales[8]};
    meanwhile();
    wait_for_products<0>();
    pin(integers);
#pragma unroll
    for (int i = 0; i < kFoldedRows / 2; ++i)
      sums[i] = fmaf(static_cast<float>(integers[i]), of_tokens[i / 2 % 2], sums[i]);
  }

  PACKDOT_DEVICE void multiply_jobs() const {
    const int first = warp_ / 4 * Plan::kChunk;
    RingCursor at;
#pragma unroll 1
    for (int index = blockIdx.x; index < jobs().count(); index += gridDim.x) {
      const GemmJob job = jobs()[index];
      const FoldedOutputs outputs(args_, job, warp_,
                                  shared_ + Plan::kBoxesAt + warp_ / 4 * Plan::kBoxesBytes,
                                  header_.rows[warp_ / 4]);
      const bool both = job.tokens > kPiece + first;
      FoldedSums sums = {};
      const auto await_stage = [&] { header_.stages[at.stage].filled.wait(at.parity); };
      await_stage();
      int previous = -1;
#pragma unroll 1
      for (int left = groups(); left > 0; --left) {
        const int stage = at.stage;
        multiply_chunk(sums[0], first, stage, [&] {
          if (previous >= 0) release(previous);
          previous = stage;
          at.advance(Plan::kStages);
          if (!both && left > 1) await_stage();
        });
        if (!both) continue;
        multiply_chunk(sums[1], kPiece + first, stage, [&] {
          if (left > 1) await_stage();
        });
      }
      release(previous);
      outputs.write(sums);
    }
    FoldedOutputs::drain();
  }

  const FoldedGemmArgs& args_;
  const GemmArgs& gemm_;
  std::byte* shared_;
  Header& header_;
  int warp_ = warp_index();
};

template <SchemeId Id>
__global__ void __launch_bounds__(FoldedPlan::kThreads, 1)
    folded_gemm(const __grid_constant__ FoldedGemmArgs args) {
  extern __shared__ __align__(1024) std::byte shared[];
  FoldedBlock<Id>(args, held(shared)).run();
}

template <SchemeId Id>
Kernel<FoldedGemmArgs> folded_gemm_if_any() {
  if constexpr (can_fold(Id)) {
    return make_kernel<FoldedGemmArgs>(folded_gemm<Id>, "folded_gemm");
  } else {
    return {};
  }
}

}  // namespace

Kernel<FoldedGemmArgs> folded_gemm_kernel(SchemeId id) {
  return [&]<size_t... Ids>(std::index_sequence<Ids...>) {
    return std::array{folded_gemm_if_any<static_cast<SchemeId>(Ids)>()...}[static_cast<size_t>(id)];
  }
  (std::make_index_sequence<kSchemes.size()>());
}

}  // namespace packdot::cuda
