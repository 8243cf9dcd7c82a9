// Attention on an f16 cache: dense, and on as many tokens chosen by an index or by page statistics.
#include <algorithm>
#include <array>
#include <deque>
#include <iterator>

#include "bench.h"
#include "options.h"
#include "random_index.h"
#include "support.h"

namespace packdot::cli {
namespace {

constexpr int kHeadSize = 128;
constexpr int kPageTokens = KvPages().page_tokens;
constexpr int kBlockPages = kBlockTokens / kPageTokens;
constexpr int64_t kMostCaches = 64;

struct SparseStep {
  int batch = 1;
  int queries = 1;
  int length = 131072;
  int heads = 32;
  int kv_heads = 8;
  int key_heads = 0;
  int top = 16;
  std::string format = "nvfp4";
};

/// Each way to attend is a list of ops on one copy of its operands. Copies are read in turn, so
/// that all come from memory.
class Methods {
 public:
  Methods(const Device& device, const SparseStep& step)
      : device_(device),
        step_(step),
        shape_{.queries = step.queries,
               .lengths = std::vector(step.batch, step.length),
               .heads = step.kv_heads,
               .key_heads = step.key_heads,
               .format = {parse_fp4_format(step.format), ScaleLayout::Preordered}},
        pages_(ceil_div(step.length, kPageTokens)),
        rows_(pages_ * step.batch * step.kv_heads * kPageTokens) {
    check(std::max(rows_, shape_.tokens()) <= INT32_MAX,
          "{} queries on {} keys are above the limit of {} of each", shape_.tokens(), rows_,
          INT32_MAX);
    const auto counting = [](int64_t count, int stride) {
      std::vector<int32_t> values(count);
      for (int i = 0; i < count; ++i) values[i] = i * stride;
      return values;
    };
    std::vector<int32_t> reach(shape_.tokens());
    for (int64_t m = 0; m < shape_.tokens(); ++m) {
      reach[m] = static_cast<int32_t>(
          ceil_div(step.length - step.queries + m % step.queries + 1, kPageTokens));
    }
    reach_ = keep(upload_indices(device, reach));
    const int64_t width = int64_t{step.heads} * kHeadSize;
    attention_ = {
        .q = keep(random_activations(device, DType::F32, shape_.tokens(), width)),
        .page_table = keep(upload_indices(device, counting(pages_ * step.batch, 1), step.batch)),
        .query_starts = keep(upload_indices(device, counting(step.batch + 1, step.queries))),
        .lengths = keep(upload_indices(device, shape_.lengths)),
        .y = keep(device.allocate(DType::F32, shape_.tokens(), width))};
    caches_.resize(copies_of(cache_bytes()));
    for (KvPages& cache : caches_) {
      cache = {random_rows(rows_, kHeadSize, 0), random_rows(rows_, kHeadSize, 0), step.kv_heads,
               kPageTokens};
    }
  }

  int64_t copies_of(int64_t bytes) const {
    return std::min(ceil_div(rotation_bytes(device_), bytes), kMostCaches);
  }
  int64_t cache_bytes() const { return 2 * rows_ * kHeadSize * size_of(DType::F16); }
  int64_t listed_bytes() const {
    return cache_bytes() / pages_ * std::min<int64_t>(pages_, step_.top * kBlockPages);
  }

  std::vector<Op> dense(int64_t copy) { return {attention(copy)}; }

  std::vector<Op> indexed(int64_t copy) {
    BlockScores scores = indexes_.emplace_back(device_, shape_, copy).op();
    scores.valid = keep(device_.allocate(DType::I32, 1, shape_.tokens()));
    Attention op = attention(copy);
    op.selected = lists(step_.top);
    op.block_pages = kBlockPages;
    const IndexQuantize quantize = {
        .x = op.q, .y = scores.q, .format = scores.format, .summed = step_.heads / step_.kv_heads};
    return {quantize, scores, TopBlocks{scores.y, step_.kv_heads, scores.valid, 0, 1, op.selected},
            op};
  }

  std::vector<Op> shortlisted(int64_t copy) {
    Attention op = attention(copy);
    op.selected = lists(step_.top * kBlockPages);
    const Tensor scores = keep(device_.allocate(DType::F32, step_.kv_heads * pages_, op.q.rows));
    return {PageRelevance{op.q, random_rows(rows_ / kPageTokens, 2 * kHeadSize, copy),
                          step_.kv_heads, op.page_table, op.query_starts, reach_, scores},
            TopBlocks{scores, step_.kv_heads, reach_, 0, kBlockPages, op.selected}, op};
  }

 private:
  Tensor keep(Buffer buffer) { return buffers_.emplace_back(std::move(buffer)); }

  Tensor lists(int64_t size) {
    return keep(device_.allocate(DType::I32, shape_.tokens(), step_.kv_heads * size));
  }

  Attention attention(int64_t copy) const {
    Attention op = attention_;
    op.cache = caches_[copy % std::ssize(caches_)];
    return op;
  }

  /// F16 values from 1/2 to 1, of either sign. They are made from bits, since a cache is large.
  Tensor random_rows(int64_t rows, int64_t cols, uint64_t seed) {
    const Tensor all = keep(device_.allocate(DType::F16, rows, cols));
    constexpr int64_t kRowsAtOnce = 4096;
    std::mt19937_64 random(seed);
    std::vector<uint64_t> words;
    for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
      const Tensor part = all.slice_rows(first, std::min(kRowsAtOnce, rows - first));
      words.resize(part.rows * cols / 4);
      for (uint64_t& word : words) word = (random() & 0x83FF83FF83FF83FF) | 0x3800380038003800;
      device_.upload(part, std::as_bytes(std::span(words)));
    }
    return all;
  }

  const Device& device_;
  SparseStep step_;
  IndexShape shape_;
  int64_t pages_;  ///< in a sequence
  int64_t rows_;   ///< in a pool of keys
  std::vector<Buffer> buffers_;
  std::deque<RandomIndex> indexes_;
  std::vector<KvPages> caches_;
  Tensor reach_;
  Attention attention_;  ///< without a cache
};

}  // namespace

void bench_sparse_command(Arguments& arguments) {
  SparseStep step;
  std::string only;
  int repetitions = 5;
  arguments.add("--batch", &step.batch, "Sequences").range(1, 1 << 16);
  arguments.add("--length", &step.length, "Tokens in each").range(1, 1 << 24);
  arguments.add("--queries", &step.queries, "How many of the last ones attend").range(1, 1 << 24);
  arguments.add("--heads", &step.heads, "Query heads, of size 128").range(1, 1024);
  arguments.add("--kv-heads", &step.kv_heads, "KV heads, each with an index head").range(1, 1024);
  arguments.add("--index-key-heads", &step.key_heads, "Heads of the index (default: --kv-heads)")
      .range(1, 1024);
  arguments.add("--top", &step.top, "Blocks of 128 to read, the query's own included")
      .range(1, 1 << 17);
  arguments.add("--format", &step.format, "nvfp4 or mxfp4");
  arguments.add("--method", &only, "dense, index or shortlist (default: all three)")
      .choices({"dense", "index", "shortlist"});
  arguments.add("-r,--repetitions", &repetitions, "Samples to take the median of").range(1, 1e6);
  const DeviceArguments device_arguments(arguments);
  Results results(arguments);
  arguments.parse();
  if (step.key_heads == 0) step.key_heads = step.kv_heads;
  if (step.heads % step.kv_heads != 0 || step.kv_heads % step.key_heads != 0) {
    throw UsageError(
        fmt::format("--heads {}, --kv-heads {} and --index-key-heads {} must each be a multiple of "
                    "the next",
                    step.heads, step.kv_heads, step.key_heads));
  }
  if (step.queries > step.length) {
    throw UsageError(fmt::format("--queries {} is above --length {}", step.queries, step.length));
  }
  const std::array all = {std::pair("dense", &Methods::dense),
                          std::pair("index", &Methods::indexed),
                          std::pair("shortlist", &Methods::shortlisted)};

  const Device device = device_arguments.open();
  Methods methods(device, step);
  double dense_seconds = 0;
  for (const auto& [name, make] : all) {
    if (!only.empty() && only != name) continue;
    const bool dense = make == &Methods::dense;
    const int64_t copies =
        methods.copies_of(dense ? methods.cache_bytes() : methods.listed_bytes() * step.queries);
    std::vector<Op> ops;
    for (int64_t copy = 0; copy < copies; ++copy) {
      std::ranges::copy((methods.*make)(copy), std::back_inserter(ops));
    }
    const double seconds =
        seconds_per_run(device, device.record(ops), repetitions) / static_cast<double>(copies);
    if (dense) dense_seconds = seconds;
    std::vector<Field> fields = {
        {"method", "method", name},
        {"batch", "batch", step.batch},
        {"queries", "queries", step.queries},
        {"length", "length", step.length},
        {"tokens_read", "tokens read",
         dense ? step.length : std::min(step.length, step.top * kBlockTokens)},
        {"microseconds", "microseconds", 1e6 * seconds}};
    if (only.empty()) fields.push_back({"speedup", "speed-up", dense_seconds / seconds});
    fields.push_back({"copies", "", copies});
    fields.push_back({"device", "device", device.info().name});
    results.print(fields);
  }
}

}  // namespace packdot::cli
