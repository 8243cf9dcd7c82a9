#include "backends/cuda/kernels/attention.h"

#include "backends/cuda/encoder.h"
#include "backends/cuda/hopper/attention.h"
#include "backends/cuda/operands.h"
#include "core/check.h"
#include "ops/op.h"

namespace packdot::cuda {
namespace {

size_t choose_shape(int64_t head_size, int64_t queries_per_sequence) {
  const auto* found = std::ranges::find_if(kAttentionShapes, [&](const AttentionShape& shape) {
    return shape.head_size >= head_size && (shape.key_warps > 1) == (queries_per_sequence <= 32);
  });
  return found - kAttentionShapes.begin();
}

}  // namespace

void encode(Encoder& encoder, const KvAppend& op) {
  const int64_t threads = op.k.rows * op.cache.kv_heads * ceil_div(op.cache.head_size(), 4);
  encoder.launch(
      append_kernel(), {ceil_div(threads, kAppendThreads), kAppendThreads},
      {rows_of(op.k), rows_of(op.v), op.k.rows, op.slots.row<int32_t>(0), pool_of(op.cache)});
}

void encode(Encoder& encoder, const Attention& op) {
  check(!op.packed.keys && !op.selected,
        "attention: cuda has no kernel for compressed or selected pages; use the cpu device");
  check(
      op.cache.keys.type == DType::F16 && !is_coded(op.cache),
      "attention: cuda has no kernel for a bf16, E4M3, nvfp4 or scaled cache; use the cpu device");
  check(!op.ragged.key_starts && !op.query_offsets,
        "attention: cuda has no kernel for ragged pages or query_offsets; use the cpu device");
  if (op.step) return launch_step(encoder, op, *op.step);
  const PagePool pool = pool_of(op.cache);
  const int64_t tokens = op.q.rows;
  const int64_t heads = op.q.cols / pool.head_size;
  const int64_t queries = tokens * heads / pool.kv_heads;
  const int64_t sequences = op.page_table.rows;
  check(queries + sequences <= kMostCount, "attention: {} queries exceed the limit of {} on cuda",
        queries + sequences, kMostCount);
  const int most_keys = most_keys_of(op);
  const size_t index = choose_shape(pool.head_size, queries / std::max<int64_t>(sequences, 1));
  const AttentionShape& shape = kAttentionShapes[index];
  const bool flash = shape.key_warps == 1 && suits_flash(encoder.gpu(), op);
  const int block_queries = flash ? FlashPlan::kQueries : shape.queries();
  const int stage_keys = flash ? FlashPlan::kKeys : shape.keys;

  // Lengths are known only on the device, so the keys are split for the longest they may be.
  const int64_t busy = std::max(ceil_div(queries, block_queries), sequences) * pool.kv_heads;
  const int64_t wanted = int64_t{flash ? 1 : 2} * encoder.gpu().multiprocessors() / busy;
  const int64_t splits =
      std::clamp<int64_t>(std::min(wanted, ceil_div(most_keys, stage_keys)), 1, kMostSplits);
  const AttentionResults out{rows_of(op.y), rows_of(op.lse)};
  const auto floats = [&](int64_t cols) {
    return Rows{encoder.take_workspace<std::byte>(tokens * splits * cols * 4), cols * 4};
  };

  const AttentionArgs args{
      .q = rows_of(op.q),
      .tokens = static_cast<int>(tokens),
      .heads_per_kv_head = static_cast<int>(heads / pool.kv_heads),
      .pool = pool,
      .page_table = rows_of(op.page_table),
      .most_keys = most_keys,
      .query_starts = op.query_starts.row<int32_t>(0),
      .lengths = op.lengths.row<int32_t>(0),
      .sequences = static_cast<int>(sequences),
      .scale = score_scale(op),
      .causal = op.causal,
      .tiles = static_cast<int>(queries / block_queries + sequences + 1),
      .splits = static_cast<int>(splits),
      .out = splits == 1 ? out : AttentionResults{floats(op.q.cols), floats(heads)}};
  const int64_t blocks = args.tiles * splits * pool.kv_heads;
  if (flash) {
    launch_flash(encoder, blocks, args);
  } else {
    encoder.launch(attention_kernel(index), {blocks, shape.threads(), shape.shared_bytes()}, args);
  }
  encoder.detail("head size {}, {} queries, {} splits{}", shape.head_size, block_queries, splits,
                 pool.aligned ? "" : ", slow copies: cache rows are not 16-byte aligned");
  if (splits == 1) return;
  encoder.launch(
      merge_kernel(), {ceil_div(tokens * heads, kMergeWarps), kMergeWarps * kWarp},
      {args.out, out, args.tokens, static_cast<int>(heads), pool.head_size, args.splits});
}

}  // namespace packdot::cuda
