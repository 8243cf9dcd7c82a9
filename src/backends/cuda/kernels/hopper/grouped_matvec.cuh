// The experts' products for a batch that gives each expert a few tokens, where the aim is never to
// let memory idle.
//
// A *run* is up to eight pairs of one expert, and a job is one tile for one run. Every block lists
// the runs for itself, and each of its teams takes an equal range of the jobs, so that it reads one
// stretch of memory and seldom changes its tokens. Those stay in registers. Unlike in matvec, a
// block fills its multiprocessor: half as many warps could not keep up with memory. So the next
// product cannot start beside it, and the first tiles of that are prefetched to L2 instead.
//
//   1 warp        | TMA: tiles 0 to 3 |      | add in order | TMA: tile 4 | epilogue, store |
//                       v filled                ^ summed
//   1 to 16 warps | load x | decode and mma, each its own 256 columns (split-K) | tile 1 ...
#pragma once

#include "backends/cuda/kernels/epilogue.cuh"
#include "backends/cuda/kernels/hopper/matvec.h"
#include "backends/cuda/kernels/hopper/ptx.cuh"
#include "backends/cuda/kernels/route.cuh"
#include "backends/cuda/kernels/scan.cuh"
#include "backends/cuda/kernels/tile_reader.cuh"

namespace packdot::cuda {

template <SchemeId Id>
class GroupedMatvecBlock {
  using Args = GroupedMatvecArgs;
  static constexpr int kCols = Args::kWarpCols;
  static constexpr int kRunPairs = 8;

  struct Run {
    int16_t expert;
    int16_t skipped;  ///< pairs of that expert in earlier runs
  };

  struct Header {
    struct {
      Barrier filled;
      Barrier summed;
    } stages[Args::kMostStages];
    int scanned[kWarp];
    Run runs[Args::kMostPairs];
    int16_t experts[Args::kMostPairs];  ///< of each pair
  };
  static_assert(sizeof(Header) <= Args::kHeaderBytes);
  static_assert(3 * Decoder<Id>::kGroupBytes <= Args::kGapBytes);

  struct Job {
    int run;
    int tile;

    PACKDOT_DEVICE void advance(int tiles) {
      if (++tile == tiles) tile = 0, ++run;
    }
  };

  struct Range {
    Job first;
    int jobs;
  };

 public:
  PACKDOT_DEVICE GroupedMatvecBlock(const Args& args, std::byte* shared)
      : args_(args),
        product_(args.product),
        shared_(shared),
        header_(*reinterpret_cast<Header*>(shared)) {
    const unsigned warp = warp_index();
    team_ = warp % args.teams, member_ = warp / args.teams;
  }

  PACKDOT_DEVICE void run() {
    if (threadIdx.x < args_.teams * args_.stages) {
      header_.stages[threadIdx.x].filled.init(kWarp);
      header_.stages[threadIdx.x].summed.init(args_.splits * kWarp);
    }
    for (int e = threadIdx.x; e < product_.choices.among; e += blockDim.x) counts()[e] = 0;
    publish_barriers();
    if (!product_.last) wait_for_previous_kernel();
    start_next_kernel();
    count_pairs();
    __syncthreads();
    runs_ = __shfl_sync(kAllLanes, list_runs(), 0);
    const Range own = range_of(team_, args_.teams, tiles());
    first_ = own.first, jobs_ = own.jobs;
    fence_proxy_async();  // the counts lay in the ring
    __syncthreads();
    member_ < args_.splits ? multiply_tiles() : copy_and_write_tiles();
  }

 private:
  static PACKDOT_DEVICE int lane() { return threadIdx.x % kWarp; }
  PACKDOT_DEVICE int tiles() const { return product_.weights.tile_count(); }
  PACKDOT_DEVICE int* counts() const {
    return reinterpret_cast<int*>(shared_ + Args::kHeaderBytes);
  }
  PACKDOT_DEVICE auto& barriers(int stage) const {
    return header_.stages[team_ * args_.stages + stage];
  }
  PACKDOT_DEVICE std::byte* tile(int stage) const {
    return shared_ + Args::kHeaderBytes + (team_ * args_.stages + stage) * args_.stage_bytes();
  }
  PACKDOT_DEVICE float4& partial(int stage, int split) const {
    auto* all = reinterpret_cast<float4*>(tile(stage) + args_.sums_at());
    return all[split * kWarp + lane()];
  }
  PACKDOT_DEVICE int x_row(unsigned pair) const {
    return product_.last ? pair : pair / product_.choices.per_token;
  }

  PACKDOT_DEVICE void count_pairs() const {
    const unsigned per_token = product_.choices.per_token;
#pragma unroll 2
    for (unsigned pair = threadIdx.x; pair < args_.pairs; pair += blockDim.x) {
      const int expert = listed_expert(product_.choices, pair / per_token, pair % per_token);
      header_.experts[pair] = expert;
      if (expert >= 0) atomicAdd(counts() + expert, 1);
    }
  }

  /// Returns their number.
  PACKDOT_DEVICE int list_runs() const {
    const int each = (product_.choices.among + blockDim.x - 1) / blockDim.x;
    const int first = threadIdx.x * each, end = min(first + each, product_.choices.among);
    int own = 0;
#pragma unroll 1
    for (int e = first; e < end; ++e) own += (counts()[e] + kRunPairs - 1) / kRunPairs;
    auto [next, all] = scan_block(own, header_.scanned);
#pragma unroll 1
    for (int e = first; e < end; ++e) {
#pragma unroll 1
      for (int skipped = 0; skipped < counts()[e]; skipped += kRunPairs)
        header_.runs[next++] = {int16_t(e), int16_t(skipped)};
    }
    return all;
  }

  /// Of one of this block's teams, in a product with that many of them and of tiles.
  PACKDOT_DEVICE Range range_of(int team, int block_teams, unsigned tiles) const {
    const unsigned all = runs_ * tiles, teams = gridDim.x * block_teams;
    const unsigned own = team * gridDim.x + blockIdx.x;
    const unsigned first = all / teams * own + min(own, all % teams);
    return {{int(first / tiles), int(first % tiles)}, int(all / teams + (own < all % teams))};
  }

  /// Lane 4g + t gets the run's pair g, or -1. All blocks must agree on it, so pairs keep their
  /// order.
  PACKDOT_DEVICE int pair_of(const Run& run) const {
    int before = run.skipped + lane() / 4, pair = -1;
    unsigned found = 0;
#pragma unroll 4
    for (int first = 0; first < args_.pairs; first += kWarp) {
      const int at = first + lane();
      const unsigned own =
          __ballot_sync(kAllLanes, at < args_.pairs && header_.experts[at] == run.expert);
      if (found != 0) continue;
      if (before < __popc(own)) {
        found = own, pair = first;
      } else {
        before -= __popc(own);
      }
    }
    if (found == 0) return -1;
    for (; before > 0; --before) found &= found - 1;
    return pair + __ffs(found) - 1;
  }

  /// The MMA's small operand, for `cols` columns from `col` on.
  PACKDOT_DEVICE void load_tokens(uint32_t (&b)[kCols / 8], int pair, int col, int cols) const {
    const auto* row = reinterpret_cast<const uint32_t*>(product_.x.row(x_row(max(pair, 0))));
#pragma unroll
    for (int i = 0; i < kCols / 8; ++i)
      b[i] = pair >= 0 && 8 * i < cols ? row[col / 2 + 4 * i + lane() % 4] : 0;
  }

  template <bool Whole>
  PACKDOT_DEVICE float4 multiply(const std::byte* staged, const uint32_t (&b)[kCols / 8], int col,
                                 int cols) const {
    constexpr auto mma = Decoder<Id>::kUsesF16 ? mma_f16 : mma_bf16;
    const TiledMatrix& w = product_.weights;
    TileReader<Id, kCols> reader(staged, staged + w.groups_at, staged + w.supers_at, w, col);
    float chains[2][4] = {};
#pragma unroll
    for (int k = 0; k < kCols; k += 16) {
      if (!Whole && k % kSlab == 0 && k >= cols) break;
      uint32_t a[4];
      reader.read(a, k);
      mma(chains[k / 16 % 2], a, b[k / 8], b[k / 8 + 1]);
    }
    const auto sum = [&](int i) { return chains[0][i] + chains[1][i]; };
    return {sum(0), sum(1), sum(2), sum(3)};
  }

  PACKDOT_DEVICE void multiply_tiles() const {
    const int col = member_ * kCols, cols = product_.weights.cols - col;
    uint32_t b[kCols / 8];
    RingCursor at;
#pragma unroll 1
    for (int left = jobs_, run = first_.run, first = first_.tile; left > 0; ++run, first = 0) {
      const int pair = pair_of(header_.runs[run]);
      wait_for_previous_kernel();
      load_tokens(b, pair, col, cols);
      const int count = min(tiles() - first, left);
      left -= count;
#pragma unroll 1
      for (int i = 0; i < count; ++i, at.advance(args_.stages)) {
        barriers(at.stage).filled.wait(at.parity);
        partial(at.stage, member_) = cols >= kCols ? multiply<true>(tile(at.stage), b, col, cols)
                                                   : multiply<false>(tile(at.stage), b, col, cols);
        barriers(at.stage).summed.arrive();
      }
    }
  }

  PACKDOT_DEVICE const std::byte* tile_of(const TiledMatrix& w, const Job& job) const {
    return w.tile(header_.runs[job.run].expert * w.tile_count() + job.tile);
  }

  PACKDOT_DEVICE void request(Job& job, int stage) const {
    const TiledMatrix& w = product_.weights;
    const std::byte* from = tile_of(w, job);
    if (lane() == 0) {
      barriers(stage).filled.arrive_expecting(w.tile_bytes);
      stream_bytes(tile(stage), from, w.tile_bytes, barriers(stage).filled);
    } else {
      barriers(stage).filled.arrive();  // it has read the stage's partial sums
    }
    job.advance(tiles());
  }

  PACKDOT_DEVICE void prefetch_next() const {
    const auto& [w, teams, prefetched] = args_.next;
#pragma unroll 1
    for (int team = team_; team < teams; team += args_.teams) {
      auto [job, jobs] = range_of(team, teams, w.tile_count());
#pragma unroll 1
      for (int i = 0; i < min(jobs, prefetched); ++i, job.advance(w.tile_count())) {
        if (lane() == 0) prefetch_bytes_to_l2(tile_of(w, job), w.tile_bytes);
      }
    }
  }

  /// For this lane's two pairs.
  PACKDOT_DEVICE void add_splits(int stage, float2 (&totals)[2]) const {
    constexpr int kBatch = 4;
#pragma unroll 1
    for (int first = 0; first < args_.splits; first += kBatch) {
      float4 own[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        own[i] = first + i < args_.splits ? partial(stage, first + i) : float4{};
      for (const float4& each : own) totals[0] += {each.x, each.z}, totals[1] += {each.y, each.w};
    }
  }

  /// One warp does this for a whole team, so all that it can is worked out once for a run.
  template <DType Type>
  PACKDOT_DEVICE void write_tiles(Job ahead) const {
    Job job = first_;
    RingCursor at;
#pragma unroll 1
    for (int i = 0; i < jobs_;) {
      const int run = job.run, pair = pair_of(header_.runs[run]);
      const TiledMatrix weights = product_.weights.expert(header_.runs[run].expert);
      Rows y[2];
      float scales[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int own = __shfl_sync(kAllLanes, pair, lane() % 4 * 8 + 4 * j);
        y[j] = {own < 0 ? nullptr : product_.epilogue.y.row(own), 0, Type};
        scales[j] = product_.scales && own >= 0 ? product_.scales[x_row(own)] : 1.0F;
      }
#pragma unroll 1
      for (; i < jobs_ && job.run == run; ++i, job.advance(tiles()), at.advance(args_.stages)) {
        const int lower = job.tile * 8 + lane() / 4;
        Epilogue e = product_.epilogue.grouped();
        e.bias.type = DType::F32;
        const RowPair rows(e, weights, lower);
        float2 totals[2] = {};
        barriers(at.stage).summed.wait(at.parity);
        add_splits(at.stage, totals);
        if (i + args_.stages < jobs_) request(ahead, at.stage);
        if (i == max(jobs_ - args_.stages, 0)) prefetch_next();
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          e.y = y[j];
          if (e.y && lower < weights.half_rows()) rows.store(e, 0, totals[j], scales[j], {});
        }
      }
    }
  }

  PACKDOT_DEVICE void copy_and_write_tiles() const {
    Job ahead = first_;
#pragma unroll 1
    for (int stage = 0; stage < min(args_.stages, jobs_); ++stage) request(ahead, stage);
    wait_for_previous_kernel();
    product_.epilogue.y.type == DType::F32 ? write_tiles<DType::F32>(ahead)
                                           : write_tiles<DType::BF16>(ahead);
  }

  const Args& args_;
  const ExpertProduct& product_;
  std::byte* shared_;
  Header& header_;
  int team_;
  int member_;  ///< the team's last warp copies and writes
  int runs_;
  int jobs_;
  Job first_;
};

// Toolkits before 12.4 can limit registers only through the threads that must fit.
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 4
#define __maxnreg__(registers) __launch_bounds__(65536 / (registers) / 128 * 128)
#endif

/// The limit leaves registers for the small kernels around it.
template <SchemeId Id>
__global__ void __maxnreg__(80) grouped_matvec(const __grid_constant__ GroupedMatvecArgs args) {
  extern __shared__ __align__(128) std::byte shared[];
  GroupedMatvecBlock<Id>(args, held(shared)).run();
}

}  // namespace packdot::cuda
