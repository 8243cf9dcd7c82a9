#include "backends/cuda/kernels/token_attention.h"

#include "backends/cuda/operands.h"
#include "backends/cuda/page_sources.h"
#include "backends/cuda/splits.h"
#include "backends/cuda/token_attention.h"
#include "ops/op.h"

namespace packdot::cuda {
namespace {

constexpr int kBlocksAtOnce = 2;  ///< on a multiprocessor
constexpr int kRunKeys = TokenPlan::kRunKeys;

/// Whether the op's compressed pages would be decoded in registers.
bool reads_whole_pages(const Attention& op) {
  const PageSource packed = packed_source(op);
  return (packed.keys.reading.is_read_whole() || packed.values.reading.is_read_whole()) &&
         !is_slow(packed) && !is_slow(exact_source(op));
}

TokenPlan plan_for(const Attention& op, const PageSource& packed) {
  const int size = std::max<int>(std::bit_ceil<unsigned>(op.cache.head_size()), 64);
  const int run_bytes = kRunKeys * run_pitch(size);
  if (!reads_whole_pages(op)) return {size, false, run_bytes, run_bytes};
  const auto bytes = [&](const PageSide& side) {
    return side.reading.is_read_whole() ? std::max(bytes_with_basis(side.layout), run_bytes)
                                        : kCodedPageTokens / kRunKeys * run_bytes;
  };
  return {size, true, bytes(packed.keys), bytes(packed.values)};
}

/// In half a multiprocessor, beside `other_bytes`.
int warps_for(const Gpu& gpu, const TokenPlan& plan, int other_bytes) {
  const int room =
      std::min(gpu.most_shared_bytes() / kBlocksAtOnce - Gpu::kTakenByDriver, kHalfSharedBytes);
  return std::clamp((room - other_bytes) / plan.warp_bytes(), 1,
                    TokenPlan::most_warps(plan.head_size));
}

/// The blocks of a cluster for token_step, or 0 where that is slower or does not apply.
int64_t cluster_for(const Gpu& gpu, const Attention& op, const TokenPlan& plan, int warps) {
  // With more, a cluster is too small to spread the cache over the device.
  constexpr int64_t kMostRounds = 4;
  if (!gpu.hopper() || !op.step || !plan.whole_pages || warps < heads_per_kv_head(op)) return 0;
  if (packed_source(op).keys.reading.codes == PageCodes::LowRank) return 0;
  const int64_t pages = ceil_div(keys_read(op), kCodedPageTokens);
  const int64_t at_once = int64_t{kBlocksAtOnce} * gpu.multiprocessors();
  const int64_t blocks =
      std::min<int64_t>({at_once / (op.q.rows * op.cache.kv_heads), pages, kMostClusterBlocks});
  return pages <= kMostRounds * blocks * warps ? blocks : 0;
}

/// The number that finishes soonest, if every sequence is as long as it may be. `rounds` is how
/// often each warp would load keys without a split.
int64_t splits_for(const Gpu& gpu, int64_t tiles, int64_t rounds) {
  constexpr double kRoundsToStart = 2;
  const int64_t at_once = int64_t{kBlocksAtOnce} * gpu.multiprocessors();
  const auto time = [&](int64_t splits) {
    // Warps share their multiprocessor, so a round that only some of them take costs less.
    const double own = std::max(static_cast<double>(rounds) / static_cast<double>(splits), 1.0);
    return static_cast<double>(ceil_div(tiles * splits, at_once)) * (own + kRoundsToStart);
  };
  int64_t best = 1;
  for (int64_t splits = 2; splits <= kMostSplits; ++splits) {
    if (time(splits) < time(best)) best = splits;
  }
  return best;
}

StepPrologue prologue_of(const Attention& op) {
  if (!op.step) return {};
  const KvAppend& append = op.step->append;
  return {rope_args_of(op.step->rope), value_heads_of(*op.step), append.slots.row<int32_t>(0)};
}

}  // namespace

bool is_fusable_step(const Attention& op) {
  constexpr Features kAccepted = {Feature::Step,   Feature::Lse,         Feature::Unmasked,
                                  Feature::Window, Feature::PackedPages, Feature::Sinks};
  return op.step && accepts(kAccepted, op) && has_fusable_heads(op);
}

bool has_fusable_heads(const Attention& op) {
  if (op.cache.head_size() > kWidestTileHead) return false;
  const auto& [rope, append, value_norm, most_tokens] = *op.step;
  for (const Tensor& floats :
       {op.q, append.k, append.v, rope.q_norm.weight, rope.k_norm.weight, value_norm.weight}) {
    if (floats && floats.type != DType::F32) return false;
  }
  return op.q.cols / append.k.cols <= TokenPlan::kQueries;
}

bool decodes_for_many(const Attention& op) {
  if (op.cache.page_tokens != kCodedPageTokens || !pool_of(op.cache).aligned) return false;
  // A page that is decoded quickly for each token beats one that is decoded slowly for all.
  return !is_slow(tile_source(op)) || !reads_whole_pages(op);
}

void launch_token_attention(Launcher& launcher, const Attention& op) {
  PageSource packed = packed_source(op);
  const PageSource exact = exact_source(op);
  const TokenPlan plan = plan_for(op, packed);
  for (PageSide* side : {&packed.keys, &packed.values}) {
    if (!plan.whole_pages && side->reading.is_read_whole()) side->reading = {};
  }
  const int query_bytes = TokenPlan::query_bytes(plan.head_size);
  const int with_inbox = query_bytes + TokenPlan::inbox_bytes(plan.head_size);
  const int64_t cluster =
      cluster_for(launcher.gpu(), op, plan, warps_for(launcher.gpu(), plan, with_inbox));
  const int other_bytes = cluster > 0 ? with_inbox : query_bytes;
  const int warps = warps_for(launcher.gpu(), plan, other_bytes);
  const BlockLists lists = block_lists(op);
  const bool list_per_tile = op.selected && op.list_per_head;
  const int tile_queries = list_per_tile ? 1 : TokenPlan::kQueries;
  const int64_t tiles =
      ceil_div(op.q.cols / op.cache.head_size() / op.cache.kv_heads, tile_queries);
  const int64_t all_tiles = op.q.rows * op.cache.kv_heads * tiles;
  const int64_t keys = std::min(most_keys_of(op), keys_read(op));
  const int64_t splits =
      cluster > 0
          ? cluster
          : splits_for(
                launcher.gpu(), all_tiles,
                ceil_div(keys, int64_t{warps} * (plan.whole_pages ? kCodedPageTokens : kRunKeys)));

  AttentionArgs attention = attention_args(launcher, op, tiles, cluster > 0 ? 1 : splits);
  attention.splits = static_cast<int>(splits);
  launcher.launch(cluster > 0
                      ? token_step_kernel(plan.head_size)
                      : token_kernel(plan, packed.keys.reading.codes, operand_type(op.cache)),
                  {all_tiles * splits, warps * kWarp, other_bytes + warps * plan.warp_bytes(),
                   std::max(static_cast<int>(cluster), 1)},
                  {.attention = attention,
                   .plan = plan,
                   .tile_queries = tile_queries,
                   .sources = {packed, exact},
                   .exact_pages = op.exact_pages,
                   .lists = lists,
                   .list_per_tile = list_per_tile,
                   .step = prologue_of(op)});
  launcher.detail("head size {}, {} warps, {} splits{}{}", plan.head_size, warps, splits,
                  describe_packed(packed), attention.pool.aligned ? "" : kUnalignedCache);
  if (cluster == 0) merge_splits(launcher, op, attention);
}

}  // namespace packdot::cuda
