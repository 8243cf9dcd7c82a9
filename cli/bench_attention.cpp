#include <algorithm>
#include <deque>

#include "bench.h"
#include "core/check.h"
#include "core/math.h"
#include "options.h"
#include "runtime/page_pool.h"

namespace packdot::cli {
namespace {

/// Tokens that are appended at a time.
constexpr int kFillTokens = 1024;
constexpr int64_t kMostLayers = 256;

/// Gives a sequence `length` random tokens in every layer, as a model would.
void fill(const Device& device, const PagePool& pool, int layers, const Tensor& random,
          PageList& pages, int64_t length) {
  while (pages.tokens() < length) {
    const int64_t first = pages.tokens();
    const int64_t count = std::min<int64_t>(kFillTokens, length - first);
    pages.grow(count);
    std::vector<int32_t> slots(count);
    for (int64_t i = 0; i < count; ++i) slots[i] = pages.slot_of(first + i);
    const auto from_first = [&](std::span<const int32_t> list) {
      return upload_indices(device, {list.begin() + first / kPageTokens, list.end()});
    };
    const Buffer on_device = upload_indices(device, slots);
    const Buffer sources = from_first(pages.exact());
    const Buffer targets = from_first(pages.packed());
    for (int layer = 0; layer < layers; ++layer) {
      device.run(KvAppend{random.slice_rows(0, count), random.slice_rows(kFillTokens, count),
                          on_device, pool.exact(layer)});
      if (!pool.compresses()) continue;
      device.run(KvCompress{pool.exact(layer), pool.packed(layer), sources, targets});
    }
    device.synchronize();
    if (pages.tokens() < length) pages.retire();
  }
}

struct Step {
  int batch = 1;
  int length = 8192;
  int queries = 1;
  bool unmasked = false;
  int heads = 32;
  int kv_heads = 8;
  int head_size = 128;
  int repetitions = 5;
};

std::vector<Field> time_step(const Device& device, const Step& step, const KvOptions& options) {
  PoolShape shape = {1,
                     step.kv_heads,
                     step.head_size,
                     ceil_div(step.length, kPageTokens),
                     step.batch,
                     int64_t{kFillTokens} * step.batch};
  check_kv_options(options, shape, device);
  const auto token_bytes = static_cast<int64_t>(PagePool(device, shape, options).bytes_per_token());
  const int64_t bytes = token_bytes * step.length * step.batch;
  // Each layer is a cache of its own, and they are read in turn.
  shape.layers = static_cast<int>(std::min(ceil_div(rotation_bytes(device), bytes), kMostLayers));
  const auto pool = std::make_shared<PagePool>(device, shape, options);

  const Buffer random =
      random_activations(device, DType::F32, 2 * kFillTokens, step.kv_heads * step.head_size);
  std::deque<PageList> sequences;
  std::vector<int32_t> exact;
  std::vector<int32_t> packed;
  for (int s = 0; s < step.batch; ++s) {
    PageList& pages = sequences.emplace_back(pool);
    fill(device, *pool, shape.layers, random, pages, step.length);
    exact.insert(exact.end(), pages.exact().begin(), pages.exact().end());
    packed.insert(packed.end(), pages.packed().begin(), pages.packed().end());
  }
  std::vector<int32_t> starts(step.batch + 1);
  for (int s = 0; s <= step.batch; ++s) starts[s] = s * step.queries;
  const int64_t width = int64_t{step.heads} * step.head_size;
  const Buffer q = random_activations(device, DType::F32, starts.back(), width);
  const Buffer y = device.allocate(DType::F32, starts.back(), width);
  const Buffer table = upload_indices(device, exact, step.batch);
  const Buffer packed_table =
      pool->compresses() ? upload_indices(device, packed, step.batch) : Buffer();
  const Buffer query_starts = upload_indices(device, starts);
  const Buffer lengths = upload_indices(device, std::vector(step.batch, step.length));
  std::vector<Op> ops(shape.layers);
  for (int layer = 0; layer < shape.layers; ++layer) {
    ops[layer] = Attention{.q = q,
                           .cache = pool->exact(layer),
                           .page_table = table,
                           .query_starts = query_starts,
                           .lengths = lengths,
                           .y = y,
                           .causal = !step.unmasked,
                           .packed = pool->packed(layer),
                           .packed_table = packed_table,
                           .exact_pages = pool->window_pages()};
  }
  const double seconds =
      seconds_per_run(device, device.record(ops), step.repetitions) / shape.layers;
  const double mean_keys = step.length - (step.unmasked ? 0 : (step.queries - 1) / 2.0);
  const double flops = 4 * mean_keys * starts.back() * static_cast<double>(width);
  return {{"batch", "batch", step.batch},
          {"length", "length", step.length},
          {"queries", "queries", step.queries},
          {"heads", "heads", step.heads},
          {"kv_heads", "KV heads", step.kv_heads},
          {"microseconds", "microseconds", 1e6 * seconds},
          {"gigabytes_per_second", "GB/s", 1e-9 * static_cast<double>(bytes) / seconds},
          {"tflops", "TFLOPS", 1e-12 * flops / seconds},
          {"copies", "", shape.layers},
          {"device", "device", device.info().name},
          {"kernel", "kernel", device.describe(ops[0])}};
}

}  // namespace

void bench_attention_command(Arguments& arguments) {
  Step step;
  const CacheArguments cache(arguments);
  arguments.add("--batch", &step.batch, "Sequences").range(1, 1 << 16);
  arguments.add("--length", &step.length, "Tokens in each").range(1, 1 << 24);
  arguments.add("--queries", &step.queries, "The last tokens of each that attend, as in a prefill")
      .range(1, 1 << 14);
  arguments.add("--no-mask", &step.unmasked, "Let every query see every key");
  arguments.add("--heads", &step.heads, "Query heads").range(1, 1024);
  arguments.add("--kv-heads", &step.kv_heads, "KV heads").range(1, 1024);
  arguments.add("--head-size", &step.head_size, "Channels in a head").range(1, 256);
  arguments.add("-r,--repetitions", &step.repetitions, "Samples to take the median of")
      .range(1, 1e6);
  const DeviceArguments device(arguments);
  Results results(arguments);
  arguments.parse();
  if (step.heads % step.kv_heads != 0) {
    throw UsageError(
        fmt::format("--heads {} is not a multiple of --kv-heads {}", step.heads, step.kv_heads));
  }
  if (step.queries > step.length) {
    throw UsageError(fmt::format("--queries {} exceeds --length {}", step.queries, step.length));
  }

  const KvOptions options = cache.options();
  std::vector<Field> fields = time_step(device.open(), step, options);
  fields.insert(fields.begin(), {"kv", "kv", cache.preset});
  results.print(fields);
}

}  // namespace packdot::cli
