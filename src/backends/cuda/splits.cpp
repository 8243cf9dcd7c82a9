#include "backends/cuda/splits.h"

#include "backends/cuda/operands.h"
#include "ops/op.h"

namespace packdot::cuda {

AttentionArgs attention_args(Launcher& launcher, const Attention& op, int64_t tiles,
                             int64_t splits) {
  const int64_t heads = op.q.cols / op.cache.head_size();
  const auto floats = [&](int64_t cols) {
    return Rows{launcher.take_workspace<std::byte>(op.q.rows * splits * cols * 4), cols * 4};
  };
  return {.q = rows_of(op.q),
          .heads_per_kv_head = static_cast<int>(heads / op.cache.kv_heads),
          .pool = pool_of(op.cache),
          .page_table = table_of(exact_table(op)),
          .sequences = sequences_of(op),
          .scale = score_scale(op) * op.cache.key_tensor_scale,
          .value_scale = op.cache.value_tensor_scale,
          .tiles = static_cast<int>(tiles),
          .splits = static_cast<int>(splits),
          .out = splits == 1 ? AttentionResults{rows_of(op.y), rows_of(op.lse)}
                             : AttentionResults{floats(op.q.cols), floats(heads)},
          .sinks = op.sinks.row<float>(0),
          .mask = rows_of(op.mask)};
}

void merge_splits(Launcher& launcher, const Attention& op, const AttentionArgs& args) {
  if (args.splits == 1) return;
  const int heads = args.heads_per_kv_head * args.pool.kv_heads;
  const int64_t warps = op.q.rows * heads * ceil_div(args.pool.head_size, kWarp);
  launcher.launch(merge_kernel(), {ceil_div(warps, kMergeWarps), kMergeWarps * kWarp},
                  {.partial = args.out,
                   .out = {rows_of(op.y), rows_of(op.lse)},
                   .tokens = args.sequences.tokens,
                   .heads = heads,
                   .head_size = args.pool.head_size,
                   .splits = args.splits});
}

}  // namespace packdot::cuda
