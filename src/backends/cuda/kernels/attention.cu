#include <utility>

#include "backends/cuda/kernels/attention.cuh"

namespace packdot::cuda {
namespace {

__global__ void __launch_bounds__(kAppendThreads) append(const __grid_constant__ AppendArgs args) {
  const PagePool& pool = args.pool;
  const int runs = (pool.head_size + 7) / 8;
  const int64_t index = int64_t{blockIdx.x} * kAppendThreads + threadIdx.x;
  const int64_t token = index / (runs * pool.kv_heads);
  const auto in_token = static_cast<int>(index - token * runs * pool.kv_heads);
  const int head = in_token / runs;
  const int col = in_token % runs * 8;
  const int count = pool.head_size - col;
  start_next_kernel();
  wait_for_previous_kernel();
  if (token >= args.tokens) return;

  const int slot = args.slots[token];
  const auto k = load_floats<8>(args.k, token, head * pool.head_size + col, count);
  const auto v = load_floats<8>(args.v, token, head * pool.head_size + col, count);
  const KeyRows rows = pool.rows(slot >> pool.page_shift, head, slot, 1);
  if (rows.count == 0) return;
  store_floats(pool.keys, rows.first, col, count, cacheable(k));
  store_floats(pool.values, rows.first, col, count, cacheable(v));
}

template <int ShapeIndex, class Args>
__global__ void __launch_bounds__(AttentionBlock<ShapeIndex, Args>::kThreads)
    attention(const __grid_constant__ Args args) {
  extern __shared__ __align__(16) std::byte shared[];
  __shared__ typename AttentionBlock<ShapeIndex, Args>::RunEnds run_ends;
  start_next_kernel();
  wait_for_previous_kernel();
  AttentionBlock<ShapeIndex, Args>(args, shared, run_ends).run();
}

/// All loads are in flight at once, since their latency is nearly all of this kernel's time.
__global__ void __launch_bounds__(kMergeWarps* kWarp)
    merge(const __grid_constant__ MergeArgs args) {
  const int lane = threadIdx.x % kWarp;
  const int64_t warp = int64_t{blockIdx.x} * kMergeWarps + threadIdx.x / kWarp;
  const int parts = (args.head_size + kWarp - 1) / kWarp;
  const int col = static_cast<int>(warp % parts) * kWarp + lane;
  const int64_t head = warp / parts % args.heads;
  const int64_t token = warp / parts / args.heads;
  start_next_kernel();
  wait_for_previous_kernel();
  if (token >= args.tokens) return;

  const auto partial = [&](const Rows& rows, int split) {
    return reinterpret_cast<const float*>(rows.row(token * args.splits + split));
  };
  const int64_t at = head * args.head_size + min(col, args.head_size - 1);
  float largest = -INFINITY, total = 0.0F, y = 0.0F;
#pragma unroll 1
  for (int first = 0; first < args.splits; first += kMostSplits) {
    const int count = args.splits - first;
    const float lse = lane < count ? partial(args.partial.lse, first + lane)[head] : -INFINITY;
    float sums[kMostSplits];
#pragma unroll
    for (int i = 0; i < kMostSplits; ++i)
      sums[i] = i < count ? partial(args.partial.y, first + i)[at] : 0.0F;

    const float top = fmaxf(largest, reduce_lanes(lse, Max()));
    const float share = lse == -INFINITY ? 0.0F : __expf(lse - top);
    const float shrink = largest == -INFINITY ? 0.0F : __expf(largest - top);
    largest = top;
    total = fmaf(total, shrink, reduce_lanes(share, Sum()));
    y *= shrink;
#pragma unroll
    for (int i = 0; i < kMostSplits; ++i) y = fmaf(__shfl_sync(kAllLanes, share, i), sums[i], y);
  }
  if (col < args.head_size) store_element(args.out.y, token, at, total == 0.0F ? 0.0F : y / total);
  if (col == 0 && args.out.lse) store_element(args.out.lse, token, head, largest + logf(total));
}

template <size_t... Shapes>
auto attention_kernels(std::index_sequence<Shapes...>) {
  return std::array{make_kernel<AttentionArgs>(attention<Shapes, AttentionArgs>, "attention")...};
}

}  // namespace

Kernel<AppendArgs> append_kernel() { return make_kernel<AppendArgs>(append, "append"); }
Kernel<MergeArgs> merge_kernel() { return make_kernel<MergeArgs>(merge, "merge"); }

Kernel<AttentionArgs> attention_kernel(size_t shape) {
  return attention_kernels(std::make_index_sequence<kAttentionShapes.size() - 1>())[shape];
}

Kernel<ListedAttentionArgs> listed_attention_kernel(int head_size) {
  using Args = ListedAttentionArgs;
  return make_kernel<Args>(head_size == 64    ? attention<attention_shape(64, true), Args>
                           : head_size == 128 ? attention<attention_shape(128, true), Args>
                                              : attention<attention_shape(256, true), Args>,
                           "attention");
}

Kernel<PackedAttentionArgs> packed_attention_kernel(int head_size) {
  using Args = PackedAttentionArgs;
  return make_kernel<Args>(head_size == 64    ? attention<packed_attention_shape(64), Args>
                           : head_size == 128 ? attention<packed_attention_shape(128), Args>
                                              : attention<packed_attention_shape(256), Args>,
                           "attention");
}

}  // namespace packdot::cuda
