#include "backends/cuda/kernels/hopper/by_block.h"

#include "backends/cuda/hopper/by_block.h"
#include "backends/cuda/operands.h"
#include "backends/cuda/page_sources.h"
#include "backends/cuda/splits.h"
#include "backends/cuda/token_attention.h"

namespace packdot::cuda {
namespace {

using Plan = ByBlockPlan;

/// More tokens at a time would read each block less often, but need more workspace.
constexpr int64_t kPartialBytes = int64_t{512} << 20;
static_assert(kPartialBytes / (2 * 64) <= Plan::kMostPartials);

int64_t list_length(const Attention& op) { return op.selected.cols / lists_of(op); }
int64_t list_heads(const Attention& op) { return op.q.cols / op.cache.head_size() / lists_of(op); }
int64_t entries_of(const Attention& op) { return exact_table(op).rows * exact_table(op).cols; }
int ages_of(const Attention& op) { return op.packed.keys ? Plan::kBoxes + 1 : 1; }

int64_t most_tokens(const Attention& op) {
  return kPartialBytes / (2 * op.q.cols * list_length(op));
}

}  // namespace

bool suits_by_block(const Gpu& gpu, const Attention& op) {
  constexpr int64_t kFewPicks = 1024;
  constexpr Features kAccepted =
      kBatchFeatures.with({Feature::Lists, Feature::ListPerHead, Feature::PackedPages,
                           Feature::Bf16Cache, Feature::CodedCache});
  const KvPages& cache = op.cache;
  if (!gpu.hopper() || !op.selected || !accepts(kAccepted, op) ||
      !is_tile_head_size(cache.head_size()) || cache.page_tokens < Plan::kBoxKeys ||
      int64_t{cache.page_tokens} * op.block_pages != Plan::kKeys ||
      (op.packed.keys && !decodes_for_many(op)) || list_heads(op) > Plan::kTaskQueries ||
      op.q.rows * op.selected.cols < kFewPicks || entries_of(op) == 0 ||
      entries_of(op) * ages_of(op) * cache.kv_heads > kMostCount) {
    return false;
  }
  // For the mean sequence, as long as its table allows.
  const int64_t sequences = std::max<int64_t>(count_sequences(op), 1);
  const int64_t blocks = ceil_div(entries_of(op), sequences * op.block_pages);
  const int64_t lists =
      std::min(op.q.rows / sequences, most_tokens(op)) * lists_of(op) / cache.kv_heads;
  return lists * std::min(list_length(op), blocks) >= 2 * blocks;
}

void launch_by_block(Launcher& launcher, const Attention& op) {
  const int kv_heads = op.cache.kv_heads;
  const int head_size = static_cast<int>(op.cache.head_size());
  const int64_t passes = ceil_div(op.q.rows, most_tokens(op));
  const int64_t tokens = ceil_div(op.q.rows, passes);
  const int64_t queries = tokens * op.q.cols / head_size;
  const int64_t partials = queries * list_length(op);
  const int64_t picks = tokens * op.selected.cols;
  const int64_t bins = entries_of(op) * ages_of(op) * kv_heads;
  const int64_t head_tasks =
      (std::min(bins, picks) + picks / (Plan::kTaskQueries / list_heads(op))) / kv_heads + 1;
  ByBlockArgs args = {.attention = with_packed_pages(op, attention_args(launcher, op, 0, 1)),
                      .lists = block_lists(op),
                      .token_lists = static_cast<int>(lists_of(op)),
                      .list_heads = static_cast<int>(list_heads(op)),
                      .ages = ages_of(op),
                      .head_bins = static_cast<int>(bins / kv_heads),
                      .head_picks = static_cast<int>(picks / kv_heads),
                      .head_tasks = static_cast<int>(head_tasks),
                      .operands = operand_type(op.cache),
                      .queries = launcher.take_workspace<uint4>(queries * head_size / 8),
                      .to_log2 = launcher.take_workspace<float>(queries),
                      .partials = launcher.take_workspace<uint4>(partials * head_size / 8),
                      .partial_lse = launcher.take_workspace<float>(partials),
                      .bins = launcher.take_workspace<Bin>(bins),
                      .places = launcher.take_workspace<PickPlace>(picks),
                      .sorted = launcher.take_workspace<SortedPick>(picks),
                      .tasks = launcher.take_workspace<BlockTask>(head_tasks * kv_heads),
                      .totals = launcher.take_workspace<HeadTotals>(kv_heads)};
  const auto launch = [&](const Kernel<ByBlockArgs>& kernel, int64_t threads) {
    launcher.launch(kernel, {ceil_div(threads, Plan::kSortThreads), Plan::kSortThreads}, args);
  };
  // A description names the kernels of one pass.
  for (int64_t first = 0; first < (launcher.dry() ? 1 : op.q.rows); first += tokens) {
    args.first_token = static_cast<int>(first);
    args.tokens = static_cast<int>(std::min(tokens, op.q.rows - first));
    launch(prepare_picks_kernel(head_size), std::max<int64_t>(args.query_units(), bins));
    launch(count_picks_kernel(), args.picks());
    launch(plan_picks_kernel(), bins);
    launch(sort_picks_kernel(), args.picks());
    launcher.launch(by_block_kernel(head_size, args.operands),
                    {int64_t{Plan::blocks_at_once(head_size)} * launcher.gpu().multiprocessors(),
                     kWarpgroup, Plan::shared_bytes(head_size)},
                    args);
    launcher.detail("head size {}, {} tokens at a time{}{}", head_size, tokens,
                    describe_packed(args.attention.packed),
                    args.attention.pool.aligned ? "" : kUnalignedCache);
    launch(merge_picks_kernel(args.operands), args.query_units());
  }
}

}  // namespace packdot::cuda
