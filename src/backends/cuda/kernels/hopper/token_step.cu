// TokenBlock for a decode step on a short compressed cache, where latency is all. Its pages reach
// L2 while the kernel before still runs, and its splits meet in a cluster.
#include "backends/cuda/kernels/exchange.cuh"
#include "backends/cuda/kernels/hopper/cluster_exchange.cuh"
#include "backends/cuda/kernels/token_attention.cuh"

namespace packdot::cuda {
namespace {

/// Brings a warp's first pages to L2, from both pools. The indices may still be changing, so they
/// must not stay in L1, but a wrong guess costs only time.
PACKDOT_DEVICE void prefetch_pages(const TokenArgs& args, const TokenTile& tile) {
  constexpr int kRounds = 2;
  const Sequences& batch = args.attention.sequences;
  const int lane = threadIdx.x % kWarp, splits = args.attention.splits;
  const int length =
      min(max(__ldcg(batch.lengths + tile.token), 0), batch.entries * kCodedPageTokens);
  const int first = batch.hidden(length) / kCodedPageTokens, last = (length - 1) / kCodedPageTokens;
  // A lane takes keys or values, from one pool, in one round. Exact pages lie at both ends.
  const bool exact = lane % 4 >= 2;
  const int round = lane / 4, item = warp_index() * splits + tile.split;
  const int place =
      exact && round > 0 ? last - item : first + item + round * splits * blockDim.x / kWarp;
  if (round >= kRounds || place < first || place > last || length == 0) return;
  const PageSource& source = args.sources[exact ? TokenArgs::kExact : TokenArgs::kPacked];
  const int page = __ldcg(reinterpret_cast<const int32_t*>(source.table.row(tile.token)) + place);
  if (page < 0 || page >= source.pages) return;
  const PageSide& side = lane % 2 == 0 ? source.keys : source.values;
  prefetch_bytes_to_l2(side.pages.row(int64_t{page} * args.attention.pool.kv_heads + tile.kv_head),
                       exact ? side.pages.pitch : side.reading.bytes);
}

template <int HeadSize>
__global__ void __launch_bounds__(TokenPlan::most_warps(HeadSize) * kWarp, 2)
    token_step(const __grid_constant__ TokenArgs args) {
  using Exchange = ClusterExchange<HeadSize>;
  constexpr int kInboxBytes = TokenPlan::inbox_bytes(HeadSize);
  static_assert(sizeof(typename Exchange::Shared) == kInboxBytes);
  extern __shared__ __align__(16) std::byte shared[];
  start_next_kernel();
  const TokenTile tile(args, true);
  const int query = warp_index();
  const Exchange exchange(args.attention, *reinterpret_cast<typename Exchange::Shared*>(shared),
                          tile.queries, query);
  prefetch_rope_constants(args.step.rope, query % 2 == 0 ? args.step.rope.q : args.step.rope.k);
  prefetch_pages(args, tile);
  TokenBlock<HeadSize, true, DType::F16> block(args, shared + kInboxBytes, tile);
  wait_for_previous_kernel();
  block.template attend<true>();
  if (query >= tile.queries) return;
  merge_blocks<HeadSize>(
      exchange, args.attention.splits, [&](int col) { return block.state(query, col); },
      [&](int col, const SoftmaxState& all) { block.write(tile.token, query, col, all, true); });
}

}  // namespace

Kernel<TokenArgs> token_step_kernel(int head_size) {
  return make_kernel<TokenArgs>(head_size == 64    ? token_step<64>
                                : head_size == 128 ? token_step<128>
                                                   : token_step<256>,
                                "token_step");
}

}  // namespace packdot::cuda
