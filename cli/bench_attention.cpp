#include <algorithm>

#include "bench.h"
#include "options.h"
#include "packdot/kv_cache.h"
#include "support.h"

namespace packdot::cli {
namespace {

/// Tokens that are appended at a time.
constexpr int kFillTokens = 1024;
constexpr int kMostPassTokens = 1 << 16;
constexpr int64_t kMostLayers = 256;

/// Gives every sequence of a cache the same number of random tokens, as a model would.
class Filler {
 public:
  Filler(const Device& device, KvCache& cache) : device_(device), cache_(cache) {
    const KvCacheShape& shape = cache.shape();
    const int64_t width = int64_t{shape.heads} * shape.head_size;
    random_ = random_activations(device, DType::F32, 2 * shape.batch_tokens,
                                 int64_t{shape.kv_heads} * shape.head_size);
    q_ = device.allocate(DType::F32, shape.batch_tokens, width);
    y_ = device.allocate(DType::F32, shape.batch_tokens, width);
  }

  /// Returns each layer's Attention in the last pass, which gives every sequence `last` tokens.
  std::vector<Attention> fill(int length, int last) {
    const int sequences = cache_.shape().sequences;
    // One after another, so that the pages of a sequence lie together.
    for (int s = 0; s < sequences; ++s) {
      for (int left = length - last; left > 0; left -= kFillTokens) {
        std::vector<int32_t> counts(sequences);
        counts[s] = std::min(left, kFillTokens);
        store(counts, counts[s]);
      }
    }
    return store(std::vector(sequences, last), int64_t{sequences} * last);
  }

 private:
  /// Runs a pass without its attention, which it returns.
  std::vector<Attention> store(const std::vector<int32_t>& counts, int64_t tokens) {
    const auto rows = [&](const Tensor& all, int64_t first = 0) {
      return all.slice_rows(first, tokens);
    };
    cache_.advance(counts);
    std::vector<Attention> attention;
    for (int layer = 0; layer < cache_.shape().layers; ++layer) {
      const std::vector<Op> ops =
          cache_.ops({layer, rows(q_), rows(random_), rows(random_, tokens), rows(y_)});
      for (const Op& op : std::span(ops).first(ops.size() - 1)) device_.run(op);
      attention.push_back(std::get<Attention>(ops.back()));
    }
    device_.synchronize();
    return attention;
  }

  const Device& device_;
  KvCache& cache_;
  Buffer random_;  ///< keys and then values
  Buffer q_;       ///< these two are only named
  Buffer y_;
};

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

int64_t layer_bytes(const Device& device, const KvCacheShape& shape, const KvOptions& options) {
  const WarningScope quiet({});  // the cache that is timed will give them
  const auto each = static_cast<int64_t>(KvCache(device, shape, options).bytes_per_token());
  return each * shape.context * shape.sequences;
}

std::vector<Field> time_step(const Device& device, const Step& step, const KvOptions& options) {
  // The pages of the last pass are still exact, as those of a prompt are.
  const int last = std::min({step.queries, kFillTokens, kMostPassTokens / step.batch});
  KvCacheShape shape = {.heads = step.heads,
                        .kv_heads = step.kv_heads,
                        .head_size = step.head_size,
                        .context = step.length,
                        .sequences = step.batch,
                        .batch_tokens = std::max(kFillTokens, step.batch * last)};
  const int64_t bytes = layer_bytes(device, shape, options);
  // Each layer is a cache of its own, and they are read in turn.
  shape.layers = static_cast<int>(std::min(ceil_div(rotation_bytes(device), bytes), kMostLayers));
  KvCache cache(device, shape, options);

  std::vector<int32_t> starts(step.batch + 1);
  for (int s = 0; s <= step.batch; ++s) starts[s] = s * step.queries;
  const int64_t width = int64_t{step.heads} * step.head_size;
  const Buffer q = random_activations(device, DType::F32, starts.back(), width);
  const Buffer y = device.allocate(DType::F32, starts.back(), width);
  const Buffer query_starts = upload_indices(device, starts);
  std::vector<Op> ops;
  for (Attention op : Filler(device, cache).fill(step.length, last)) {
    op.q = q;
    op.y = y;
    op.query_starts = query_starts;
    op.causal = !step.unmasked;
    ops.emplace_back(op);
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
  arguments.add("--batch", &step.batch, "Sequences").range(1, kMostPassTokens);
  arguments.add("--length", &step.length, "Tokens in each").range(1, 1 << 24);
  arguments.add("--queries", &step.queries, "The last tokens of each that attend, as in a prefill")
      .range(1, 1 << 14);
  arguments.add("--no-mask", &step.unmasked, "Let every query see every key");
  arguments.add("--heads", &step.heads, "Query heads").range(1, 1024);
  arguments.add("--kv-heads", &step.kv_heads, "KV heads").range(1, 1024);
  arguments.add("--head-size", &step.head_size, "Channels in a head").range(1, 1024);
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
