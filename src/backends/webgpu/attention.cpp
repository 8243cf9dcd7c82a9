#include <algorithm>

#include "backends/webgpu/pages.h"
#include "backends/webgpu/sequences.h"
#include "core/math.h"
#include "ops/op.h"

namespace packdot::webgpu {
namespace {

/// Also the keys in a tile, since each thread scores one.
constexpr int kFlashThreads = 128;
/// With more queries, their sums would not fit a thread's registers.
constexpr int64_t kMostRows = 16;
constexpr int64_t kMostSplits = 64;

/// The queries that a workgroup of shaders/flash.wgsl serves.
struct TileShape {
  TileShape(const Limits& limits, int64_t size, int64_t sharing, int64_t most_tokens)
      : software(limits.software) {
    const int64_t row_bytes = 4 * (round_up(size, 4) + kFlashThreads + 1);
    const int64_t fit =
        (limits.workgroup_bytes - (16 + 4) * kFlashThreads - 64) / row_bytes / 4 * 4;
    const int64_t rows = std::min<int64_t>(fit, software ? kMostRows / 2 : kMostRows);
    head_tiles = ceil_div(sharing, rows);
    heads = ceil_div(sharing, head_tiles);
    tokens = most_tokens > 1 ? rows / heads : 1;
  }

  /// Decoding a compressed page takes much code, which drivers are slow to compile many times over.
  Kernel kernel(std::string_view name, int64_t size, bool packed) const {
    const int64_t quads = ceil_div(tokens * heads, 4);
    return Kernel(name, kFlashThreads)
        .define("HEADS", heads)
        .define("QUADS", quads)
        .define("ROWS", 4 * quads)
        .define("HEAD_SIZE", size)
        .define("FOUR_LANES", team_for(ceil_div(size, 4), kFlashThreads))
        .define("DEPTH", software                ? 1
                         : !packed || quads == 1 ? 4
                         : quads > 2             ? 1
                                                 : 2);
  }

  bool software;
  int64_t heads;
  int64_t head_tiles;
  int64_t tokens;
};

void bind_exact(Kernel& kernel, const KvPages& cache) {
  constexpr std::array<std::string_view, 3> kCodings = {"float", "e4m3", "nvfp4"};
  const Definitions coding = {{"CODING", kCodings[static_cast<int>(cache.coding)]}};
  kernel.reads("keys", cache.keys)
      .reads("values", cache.values)
      .reads("keys_scales", cache.key_scales)
      .reads("values_scales", cache.value_scales)
      .instantiate("cache_rows.wgsl", "keys", coding)
      .instantiate("cache_rows.wgsl", "values", coding);
}

/// Where the kernels of one run of rows write: y itself, or parts that are yet to be merged.
struct Outputs {
  Tensor y;
  Tensor lse;
  int64_t parts;
};

class AttentionRecorder {
 public:
  AttentionRecorder(Recorder& recorder, const Attention& op)
      : recorder_(recorder),
        op_(op),
        size_(op.cache.head_size()),
        heads_(op.q.cols / size_),
        lists_(op.selected ? lists_of(op) : op.cache.kv_heads),
        capacity_(key_capacity(exact_table(op), op.cache.page_tokens)),
        block_tokens_(std::clamp<int64_t>(capacity_, 1, op.block_pages * page_tokens())),
        tile_(recorder.limits(), size_, heads_ / lists_,
              op.selected ? 1 : ceil_div(op.q.rows, std::max<int64_t>(sequences(), 1))) {}

  void encode() const {
    check(most_keys() <= INT32_MAX, "attention: lists of {} keys are too long for WebGPU",
          most_keys());
    const int64_t groups = ceil_div(op_.q.rows, tile_.tokens) * lists_ * tile_.head_tiles;
    const int64_t splits = std::clamp<int64_t>(
        std::min(2 * Recorder::kFullGrid * recorder_.submissions(flops_for(op_.q.rows)) / groups,
                 ceil_div(most_keys(), kFlashThreads)),
        1, std::clamp<int64_t>(recorder_.rows_that_fit({}, 8 * op_.q.cols), 1, kMostSplits));
    // The two pools have a kernel each, which keeps one kind of page in it.
    const int64_t parts = splits * (op_.packed_table ? 2 : 1);
    const bool merges = parts > 1 || op_.sinks;
    const int64_t scratch = merges ? 4 * parts * op_.q.cols : 0;

    for (const Run& run : recorder_.runs(op_.q.rows, {op_.q, op_.y, op_.selected}, scratch)) {
      Outputs out = {run.rows(op_.y), run.rows(op_.lse), parts};
      if (merges) {
        out.y = recorder_.scratch(Scratch::kFirst, DType::F32, run.count * parts, op_.q.cols);
        out.lse = recorder_.scratch(Scratch::kSecond, DType::F32, run.count * parts, heads_);
      }
      walk(run, out, splits, false);
      if (op_.packed_table) walk(run, out, splits, true);
      if (merges) merge(run, out);
    }
  }

 private:
  int64_t sequences() const { return op_.query_starts.cols - 1; }
  int64_t page_tokens() const { return op_.cache.page_tokens; }

  /// That one query can see. Only the device knows the lengths.
  int64_t most_keys() const {
    return op_.selected ? op_.selected.cols / lists_ * block_tokens_
                        : std::min<int64_t>(capacity_, window_of(op_));
  }
  double flops_for(int64_t rows) const {
    return 4.0 * static_cast<double>(rows * op_.q.cols) * static_cast<double>(most_keys());
  }

  void walk(const Run& run, const Outputs& out, int64_t splits, bool packed) const {
    const KvPages& cache = op_.cache;
    Kernel kernel = tile_.kernel("attention", size_, packed);
    const int64_t tiles = bind_sequences(kernel, op_, run, tile_.tokens, page_tokens());
    if (packed) {
      bind_pages(kernel, "keys", op_.packed.keys, shape_of(cache, op_.packed.key_format));
      bind_pages(kernel, "values", op_.packed.values, shape_of(cache, op_.packed.value_format));
    } else {
      bind_exact(kernel, cache);
    }
    kernel.reads("q", run.rows(op_.q))
        .reads("table", exact_table(op_))
        .reads("lengths", op_.lengths)
        .reads("packed_table", op_.packed_table)
        .reads("selected", run.rows(op_.selected))
        .writes("y", out.y)
        .writes("lse", out.lse)
        .define("PACKED", packed)
        .define("GAPS", op_.selected || (op_.packed_table && !packed))
        .pass("scale", score_scale(op_) * cache.key_tensor_scale)
        .pass("value_scale", cache.value_tensor_scale)
        .pass("kv_heads", cache.kv_heads)
        .pass("lists", lists_)
        .pass("head_tiles", tile_.head_tiles)
        .pass("exact_count", cache.pages())
        .pass("packed_count", op_.packed.keys.rows / cache.kv_heads)
        .pass("exact_pages", op_.exact_pages)
        .pass("window", window_of(op_))
        .pass("block_tokens", block_tokens_)
        .pass("splits", splits)
        .pass("parts", out.parts)
        .pass("first_part", packed ? splits : 0);
    recorder_.dispatch(std::move(kernel), tiles * lists_ * tile_.head_tiles * splits,
                       flops_for(run.count));
  }

  void merge(const Run& run, const Outputs& out) const {
    const int team = team_for(out.parts, 32);
    recorder_.dispatch_threads(Kernel("merge", kFlashThreads)
                                   .reads("parts", out.y)
                                   .reads("part_lse", out.lse)
                                   .reads("sinks", op_.sinks)
                                   .writes("y", run.rows(op_.y))
                                   .writes("lse", run.rows(op_.lse))
                                   .define("TEAM", team)
                                   .define("WHOLE_FOURS", size_ % 4 == 0)
                                   .pass("count", out.parts),
                               run.count * heads_ * ceil_div(size_, 4) * team);
  }

  Recorder& recorder_;
  const Attention& op_;
  int64_t size_;
  int64_t heads_;
  int64_t lists_;  ///< runs of heads that see the same keys
  int64_t capacity_;
  int64_t block_tokens_;
  TileShape tile_;
};

}  // namespace

void encode(Recorder& recorder, const Attention& op) {
  check(!op.mask, "attention: WebGPU has no kernel that takes a mask");
  check(op.cache.head_size() <= int64_t{4} * kFlashThreads,
        "attention: WebGPU takes heads of up to {}, not {}", 4 * kFlashThreads,
        op.cache.head_size());
  if (op.step) encode(recorder, *op.step);
  AttentionRecorder(recorder, op).encode();
}

void encode(Recorder& recorder, const WideAttention& op) {
  const int64_t size = op.q.cols;
  const TileShape tile(recorder.limits(), size, 1, op.q.rows);
  for (const Run& run : recorder.runs(op.q.rows, {op.q, op.y})) {
    Kernel kernel = tile.kernel("wide_attention", size, false);
    bind_exact(kernel, {op.k, op.v});
    kernel.reads("q", run.rows(op.q))
        .writes("y", run.rows(op.y))
        .writes("lse", {})
        .define("GAPS", false)
        .define("TOKENS", tile.tokens)
        .pass("scale", 1 / std::sqrt(static_cast<float>(size)))
        .pass("value_scale", 1.0F)
        .pass("parts", 1);
    recorder.dispatch(std::move(kernel), ceil_div(run.count, tile.tokens),
                      4.0 * static_cast<double>(run.count * size * op.k.rows));
  }
}

}  // namespace packdot::webgpu
