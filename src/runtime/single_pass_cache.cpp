#include "runtime/single_pass_cache.h"

#include <numeric>

#include "core/math.h"
#include "runtime/page_pool.h"
#include "runtime/transfer.h"

namespace packdot {

SinglePassCache::SinglePassCache(const Device& device, int64_t tokens, int kv_heads, int head_size)
    : kv_heads_(kv_heads),
      keys_(device.allocate(DType::F16, round_up(tokens, kPageTokens) * kv_heads, head_size)),
      values_(device.allocate(DType::F16, keys_.tensor().rows, head_size)),
      starts_(to_device(device, std::vector{0, static_cast<int32_t>(tokens)})),
      length_(to_device(device, std::vector{static_cast<int32_t>(tokens)})) {
  std::vector<int32_t> counting(tokens);
  std::iota(counting.begin(), counting.end(), 0);
  counting_ = to_device(device, counting);
}

void SinglePassCache::limit(const Device& device, int32_t keys) const {
  device.upload(length_, std::as_bytes(std::span(&keys, 1)));
}

KvPages SinglePassCache::pages() const { return {keys_, values_, kv_heads_, kPageTokens}; }

KvAppend SinglePassCache::append(const Tensor& k, const Tensor& v, int64_t first) const {
  return {k, v, counting_.tensor().slice_cols(first, k.rows), pages()};
}

void SinglePassCache::attend(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& y,
                             const Options& options, std::vector<Op>& ops) const {
  KvPages cache = pages();
  const Tensor& counting = counting_;
  if (k) ops.emplace_back(append(k, v));
  cache.value_tensor_scale = options.value_scale;
  // The offset of 0 keeps each query in its place when the keys end before the queries do.
  ops.emplace_back(Attention{.q = q,
                             .cache = cache,
                             .page_table = counting.slice_cols(0, cache.pages()),
                             .query_starts = options.query_starts ? options.query_starts : starts_,
                             .lengths = length_,
                             .y = y,
                             .scale = options.scale,
                             .causal = options.causal,
                             .query_offsets = options.causal ? counting.slice_cols(0, 1) : Tensor{},
                             .window = options.window,
                             .sinks = options.sinks});
}

}  // namespace packdot
