#include "backends/cuda/kernels/rope.cuh"

#include "backends/cuda/kernels/reader.cuh"

namespace packdot::cuda {
namespace {

/// A lane's pairs of one head, as the runs in which they lie in memory.
template <bool Adjacent, int kLanePairs>
struct LanePairs {
  static constexpr int kRuns = Adjacent ? 1 : 2;
  static constexpr int kRun = 2 * kLanePairs / kRuns;

  Floats<kRun> runs[kRuns];

  PACKDOT_DEVICE float& at(int pair, int element) {
    return Adjacent ? runs[0].v[2 * pair + element] : runs[element].v[pair];
  }
};

enum class Heads : uint8_t { Queries, Keys, Values };

/// Where a token's heads go, with a row for each. Absent if its slot is outside the pool.
PACKDOT_DEVICE Rows destination(const RopeKernelArgs& all, Heads operand, const Rows& from,
                                int64_t token) {
  if (all.slots == nullptr || operand == Heads::Queries)
    return {from.row(token), 2 * all.rope.pairs * size_of(from.type), from.type};
  const PagePool& pool = all.pool;
  const int slot = all.slots[token];
  const KeyRows rows = pool.rows(slot >> pool.page_shift, 0, slot, 1);
  const Rows& to = operand == Heads::Keys ? pool.keys : pool.values;
  return {rows.count > 0 ? to.row(rows.first) : nullptr, to.pitch << pool.page_shift, to.type};
}

/// A warp works out its token's angles once, for all of its heads.
template <bool Adjacent, int kLanePairs>
__global__ void __launch_bounds__(kRopeWarps* kWarp)
    rope(const __grid_constant__ RopeKernelArgs all) {
  using Own = LanePairs<Adjacent, kLanePairs>;
  constexpr int kBatch = kLanePairs > 4 ? 1 : 2, kRuns = Own::kRuns, kRun = Own::kRun;
  const RopeArgs& args = all.rope;
  const int64_t warp = int64_t{blockIdx.x} * kRopeWarps + warp_index();
  const int64_t share = all.operands() == 2 ? warp / 2 : warp / 3;
  const int64_t token = share / all.warps;
  const auto operand = static_cast<Heads>(warp - share * all.operands());
  const RotatedHeads& heads = operand == Heads::Queries ? args.q
                              : operand == Heads::Keys  ? args.k
                                                        : all.v;
  const bool turned = operand != Heads::Values;
  const bool cached = all.slots != nullptr && operand != Heads::Queries;
  start_next_kernel();
  prefetch_rope_constants(args, heads);
  wait_for_previous_kernel();
  if (token >= args.tokens || heads.heads == 0) return;

  const int lane = threadIdx.x % kWarp, size = 2 * args.pairs;
  const int part = static_cast<int>(share % all.warps);
  const Rows to = destination(all, operand, heads.values, token);
  // A lane beyond the head reads its start, so that loads need no branch, and stores nothing.
  const bool inside = lane % all.head_lanes * kLanePairs < args.pairs;
  const int first_pair = inside ? lane % all.head_lanes * kLanePairs : 0;
  const auto col = [&](int run) { return first_pair * 2 / kRuns + args.pairs * run; };
  const int count = (args.pairs - first_pair) * 2 / kRuns;
  float2 turns[kLanePairs] = {};
#pragma unroll
  for (int i = 0; i < kLanePairs && turned; ++i) {
    const int j = min(first_pair + i, args.pairs - 1);
    const int position = args.positions[j / all.axis_pairs * all.axis_stride + token];
    turns[i] = RopePair::turn(static_cast<float>(position), args.frequencies[j]);
  }
  Own weights;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    weights.runs[run] = heads.norm_weight ? load_floats<kRun>(heads.norm_weight, 0, col(run), count)
                                          : Floats<kRun>::all(1.0F);
  }

  const auto turn = [&](Own& x) {
    float factor = args.magnitude;
    if (heads.norm_weight) {
      float squares = 0.0F;
#pragma unroll
      for (int i = 0; i < 2 * kLanePairs; ++i) squares += x.at(i / 2, i % 2) * x.at(i / 2, i % 2);
      if (!inside) squares = 0.0F;
#pragma unroll
      for (int apart = 1; apart < kWarp; apart *= 2) {
        const float other = __shfl_xor_sync(kAllLanes, squares, apart);
        if (apart < all.head_lanes) squares += other;
      }
      factor *= rsqrtf(__fdividef(squares, static_cast<float>(size)) + heads.eps);
    }
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const RopePair pair = {{x.at(i, 0), x.at(i, 1)}, {weights.at(i, 0), weights.at(i, 1)}};
      const float2 result = pair.turned(turns[i], factor);
      x.at(i, 0) = result.x, x.at(i, 1) = result.y;
    }
  };
  const auto finish = [&](int head, Own& x) {
    if (turned) turn(x);
#pragma unroll
    for (int run = 0; run < kRuns && to && inside && head < heads.heads; ++run) {
      if (cached) x.runs[run] = cacheable(x.runs[run]);
      store_floats(to, head, col(run), count, x.runs[run]);
    }
  };

  const int warp_heads = kWarp / all.head_lanes, step = all.warps * warp_heads;
  with_reader<kRun>(heads.values, args.pairs % kLanePairs == 0, [&](auto read) {
    for (int first = part * warp_heads; first < heads.heads; first += kBatch * step) {
      const auto head = [&](int i) { return first + i * step + lane / all.head_lanes; };
      Own batch[kBatch];
#pragma unroll
      for (int i = 0; i < kRuns * kBatch; ++i) {
        const int64_t start = int64_t{min(head(i / kRuns), heads.heads - 1)} * size;
        batch[i / kRuns].runs[i % kRuns] = read(token, start + col(i % kRuns), count);
      }
#pragma unroll
      for (int i = kRuns * kBatch; i < 2 * kRuns * kBatch; ++i) {
        const int64_t at = int64_t{head(i / kRuns)} * size + col(i % kRuns);
        if (at < int64_t{heads.heads} * size)
          prefetch_to_l2(heads.values.row(token) + at * size_of(heads.values.type));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) finish(head(i), batch[i]);
    }
  });
}

}  // namespace

Kernel<RopeKernelArgs> rope_kernel(bool adjacent, int lane_pairs) {
  const auto with = [&]<int Pairs>() {
    return make_kernel<RopeKernelArgs>(adjacent ? rope<true, Pairs> : rope<false, Pairs>, "rope");
  };
  return lane_pairs == 4   ? with.operator()<4>()
         : lane_pairs == 8 ? with.operator()<8>()
                           : with.operator()<16>();
}

}  // namespace packdot::cuda
