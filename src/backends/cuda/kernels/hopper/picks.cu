// The kernels before and after attention by block.
#include "backends/cuda/kernels/hopper/by_block.h"
#include "backends/cuda/kernels/queries.cuh"

namespace packdot::cuda {
namespace {

constexpr int kThreads = ByBlockPlan::kSortThreads;

PACKDOT_DEVICE int begin_thread() {
  start_next_kernel();
  wait_for_previous_kernel();
  return blockIdx.x * kThreads + threadIdx.x;
}

/// Eight elements of one head of a token.
struct Unit {
  PACKDOT_DEVICE Unit(const ByBlockArgs& args, unsigned index)
      : query(index / args.row_units()), unit(index % args.row_units()) {
    const unsigned heads = args.token_lists * args.list_heads;
    token = args.first_token + query / heads;
    head = query % heads;
    first_col = head * args.attention.pool.head_size + unit / 4 * 32 + unit % 4 * 2;
  }

  PACKDOT_DEVICE int col(int word) const { return first_col + 8 * word; }

  unsigned query, unit;
  int token, head, first_col;
};

/// Empties the bins, and rounds the queries once for all their picks.
template <int HeadSize>
__global__ void __launch_bounds__(kThreads)
    prepare_picks(const __grid_constant__ ByBlockArgs args) {
  const int index = begin_thread();
  if (index < args.bins_in_all()) args.bins[index] = {};
  if (index < args.attention.pool.kv_heads) args.totals[index] = {};
  if (index / kWarp * kWarp >= args.query_units()) return;

  const Unit own(args, min(index, args.query_units() - 1));
  Floats<2> pairs[4];
  float largest = 0.0F;
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = load_floats<2>(args.attention.q, own.token, own.col(i), 2);
  for (const auto& [v] : pairs) largest = fmaxf(largest, fmaxf(fabsf(v[0]), fabsf(v[1])));
  const QueryScale scale(reduce_lanes<HeadSize / 8>(largest, Max()), args.attention.scale);
  const auto word = [&](int i) {
    return narrow(args.operands, pairs[i].v[0] * scale.factor, pairs[i].v[1] * scale.factor);
  };
  if (index >= args.query_units()) return;
  args.queries[index] = {word(0), word(1), word(2), word(3)};
  if (own.unit == 0) args.to_log2[own.query] = scale.to_log2;
}

__global__ void __launch_bounds__(kThreads) count_picks(const __grid_constant__ ByBlockArgs args) {
  const int pick = begin_thread();
  if (pick >= args.picks()) return;
  const Sequences& batch = args.attention.sequences;
  const int token_picks = args.token_lists * args.lists.length;
  const int token = args.first_token + pick / token_picks, listed = pick % token_picks;
  const int block = reinterpret_cast<const int32_t*>(args.lists.blocks.row(token))[listed];
  const int s = batch.find(token);
  const Sequence own = batch[s];
  const int visible = own.keys_seen_by(token);
  if (block < 0 || int64_t{block} * ByBlockPlan::kKeys >= visible) {
    args.places[pick].bin = -1;
    for (int i = 0; i < args.list_heads; ++i)
      args.partial_lse[pick * args.list_heads + i] = -INFINITY;
    return;
  }
  const int place = block * args.lists.block_pages;
  const int entry = (batch.page_starts != nullptr ? own.first_entry : s * batch.entries) + place;
  const int old_pages = ((visible - 1) >> batch.page_shift) - args.attention.exact_pages - place;
  const int kv_head = listed / (token_picks / args.attention.pool.kv_heads);
  const int bin =
      kv_head * args.head_bins + entry * args.ages + min(max(old_pages, 0), args.ages - 1);
  const int seen = min(visible - block * ByBlockPlan::kKeys, ByBlockPlan::kKeys);
  atomicMax(&args.bins[bin].keys, seen);
  args.places[pick] = {bin, atomicAdd(&args.bins[bin].picks, 1), seen};
}

/// Gives each bin its room among the sorted picks, and cuts it into tasks.
__global__ void __launch_bounds__(kThreads) plan_picks(const __grid_constant__ ByBlockArgs args) {
  const int index = begin_thread();
  if (index >= args.bins_in_all()) return;
  const Bin bin = args.bins[index];
  if (bin.picks == 0) return;
  const int kv_head = index / args.head_bins;
  const int most = ByBlockPlan::kTaskQueries / args.list_heads;
  HeadTotals& totals = args.totals[kv_head];
  const int first = kv_head * args.head_picks + atomicAdd(&totals.picks, bin.picks);
  BlockTask* task = args.tasks + kv_head * args.head_tasks +
                    atomicAdd(&totals.tasks, (bin.picks + most - 1) / most);
  args.bins[index].first = first;
  for (int done = 0; done < bin.picks; done += most) {
    *task++ = {index, bin.keys, first + done, min(bin.picks - done, most)};
  }
}

__global__ void __launch_bounds__(kThreads) sort_picks(const __grid_constant__ ByBlockArgs args) {
  const int pick = begin_thread();
  if (pick >= args.picks()) return;
  const PickPlace place = args.places[pick];
  if (place.bin >= 0) args.sorted[args.bins[place.bin].first + place.rank] = {pick, place.seen};
}

/// A skipped pick has an lse of -inf, and anything in its row.
template <DType Type>
__global__ void __launch_bounds__(kThreads) merge_picks(const __grid_constant__ ByBlockArgs args) {
  constexpr int kInFlight = 8;
  const int index = begin_thread();
  if (index >= args.query_units()) return;
  const Unit own(args, index);
  const int length = args.lists.length, heads = args.list_heads;
  const int first_row = own.query / heads * length * heads + own.query % heads;
  float largest = -INFINITY, total = 0.0F, sums[8] = {};
  for (int first = 0; first < length; first += kInFlight) {
    float lse[kInFlight], top = largest;
    uint4 units[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = first_row + (first + i) * heads;
      lse[i] = -INFINITY;
      if (first + i >= length) continue;
      lse[i] = args.partial_lse[row];
      units[i] = __ldcs(args.partials + row * args.row_units() + own.unit);
    }
    for (const float each : lse) top = fmaxf(top, each);
    const float shrink = top == largest ? 1.0F : fast_exp2(largest - top);
    largest = top;
    total *= shrink;
    for (float& sum : sums) sum *= shrink;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (lse[i] == -INFINITY) continue;
      const float weight = fast_exp2(lse[i] - top);
      const Floats<8> values = load_aligned<8>(&units[i], Type);
      total += weight;
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = fmaf(weight, values.v[j], sums[j]);
    }
  }
  const AttentionResults& out = args.attention.out;
  const float factor = total == 0.0F ? 0.0F : args.attention.value_scale * fast_reciprocal(total);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    store_floats(out.y, own.token, own.col(i), 2,
                 Floats<2>{{sums[2 * i] * factor, sums[2 * i + 1] * factor}});
  }
  if (own.unit == 0) store_lse(out.lse, own.token, own.head, largest, total);
}

}  // namespace

Kernel<ByBlockArgs> prepare_picks_kernel(int head_size) {
  return make_kernel<ByBlockArgs>(head_size == 64    ? prepare_picks<64>
                                  : head_size == 128 ? prepare_picks<128>
                                                     : prepare_picks<256>,
                                  "prepare_picks");
}

Kernel<ByBlockArgs> count_picks_kernel() {
  return make_kernel<ByBlockArgs>(count_picks, "count_picks");
}

Kernel<ByBlockArgs> plan_picks_kernel() {
  return make_kernel<ByBlockArgs>(plan_picks, "plan_picks");
}

Kernel<ByBlockArgs> sort_picks_kernel() {
  return make_kernel<ByBlockArgs>(sort_picks, "sort_picks");
}

Kernel<ByBlockArgs> merge_picks_kernel(DType operands) {
  return make_kernel<ByBlockArgs>(
      operands == DType::BF16 ? merge_picks<DType::BF16> : merge_picks<DType::F16>, "merge_picks");
}

}  // namespace packdot::cuda
