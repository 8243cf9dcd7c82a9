#include "backends/cuda/kernels/attention.h"

#include <bit>
#include <cmath>

#include "backends/cuda/encoder.h"
#include "core/check.h"
#include "ops/op.h"

namespace packdot::cuda {
namespace {

/// With this many keys and queries, the kernel's 32-bit counts cannot overflow.
constexpr int64_t kMostCount = int64_t{1} << 30;

PagePool pool_of(const KvPages& cache) {
  const Rows keys = rows_of(cache.keys);
  const Rows values = rows_of(cache.values);
  return {.keys = keys,
          .values = values,
          .pages = cache.pages(),
          .kv_heads = cache.kv_heads,
          .head_size = static_cast<int>(cache.head_size()),
          .page_shift = std::countr_zero(static_cast<unsigned>(cache.page_tokens)),
          .aligned = keys.aligned() && values.aligned() && cache.head_size() % 8 == 0};
}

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
  const PagePool pool = pool_of(op.cache);
  const int64_t tokens = op.q.rows;
  const int64_t heads = op.q.cols / pool.head_size;
  const int64_t queries = tokens * heads / pool.kv_heads;
  const int64_t sequences = op.page_table.rows;
  check(queries + sequences <= kMostCount, "attention: {} queries exceed the limit of {} on cuda",
        queries + sequences, kMostCount);
  const int64_t most_keys = std::min(op.page_table.cols * op.cache.page_tokens, kMostCount);
  const size_t index = choose_shape(pool.head_size, queries / std::max<int64_t>(sequences, 1));
  const AttentionShape& shape = kAttentionShapes[index];

  // Lengths are known only on the device, so the keys are split for the longest they may be.
  const int64_t busy = std::max(ceil_div(queries, shape.queries()), sequences) * pool.kv_heads;
  const int64_t wanted = int64_t{2} * encoder.gpu().multiprocessors() / busy;
  const int64_t splits =
      std::clamp<int64_t>(std::min(wanted, ceil_div(most_keys, shape.keys)), 1, kMostSplits);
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
      .most_keys = static_cast<int>(most_keys),
      .query_starts = op.query_starts.row<int32_t>(0),
      .lengths = op.lengths.row<int32_t>(0),
      .sequences = static_cast<int>(sequences),
      .scale = op.scale != 0.0F ? op.scale : 1.0F / std::sqrt(static_cast<float>(pool.head_size)),
      .causal = op.causal,
      .tiles = static_cast<int>(queries / shape.queries() + sequences + 1),
      .splits = static_cast<int>(splits),
      .out = splits == 1 ? out : AttentionResults{floats(op.q.cols), floats(heads)}};
  encoder.launch(attention_kernel(index),
                 {args.tiles * splits * pool.kv_heads, shape.threads(), shape.shared_bytes()},
                 args);
  encoder.detail("head size {}, {} queries, {} splits{}", shape.head_size, shape.queries(), splits,
                 pool.aligned ? "" : ", slow copies: cache rows are not 16-byte aligned");
  if (splits == 1) return;
  encoder.launch(
      merge_kernel(), {ceil_div(tokens * heads, kMergeWarps), kMergeWarps * kWarp},
      {args.out, out, args.tokens, static_cast<int>(heads), pool.head_size, args.splits});
}

}  // namespace packdot::cuda
