#include "ops/op.h"

#include <array>
#include <bit>
#include <variant>

#include "formats/fp4.h"
#include "formats/kv/layout.h"
#include "ops/backend.h"
#include "ops/delta_net.h"
#include "ops/expert_checks.h"
#include "ops/image_checks.h"
#include "ops/index_checks.h"
#include "ops/lora.h"
#include "ops/operands.h"
#include "ops/residual_checks.h"
#include "ops/sample.h"

namespace packdot {
namespace {

constexpr std::array<std::string_view, std::variant_size_v<Op>> kNames = {
    "linear",         "rms_norm",
    "swiglu",         "embed",
    "gather_rows",    "argmax",
    "qk_norm_rope",   "kv_append",
    "attention",      "kv_compress",
    "page_relevance", "top_blocks",
    "score_pages",    "mix_pages",
    "index_quantize", "index_append",
    "reorder_scales", "block_scores",
    "weighted_sum",   "group_norm_factors",
    "convolution",    "wide_attention",
    "route",          "experts",
    "sigmoid_gate",   "delta_net",
    "sample",         "gather_cols",
    "head_linear",    "norm_add",
    "soft_cap",       "index_scores",
    "block_mask",     "causal_convolution",
    "mix_streams",    "add_to_streams",
    "match_streams",  "transposed_linear",
    "add_lora"};

constexpr int kMostBlockPages = 1 << 16;

/// One overload for each op.
class OpChecker : Operands {
 public:
  OpChecker(std::string_view name, const Backend& backend)
      : Operands(name, backend.uses_handles()), backend_(backend) {}

  void operator()(const Linear& op) {
    matrix("weights", op.weights);
    const int64_t n = op.weights.rows();
    const int64_t outputs = op.swiglu ? n / 2 : n;
    require(!op.swiglu || n % 2 == 0, "swiglu needs an even number of weight rows, not {}", n);
    require(!op.swiglu || op.weights.uniform(), "swiglu needs weights of one layout, not {}",
            op.weights.data().segments.size());
    reads({"x", &op.x, kAny, op.weights.cols()});
    norm("norm.weight", op.norm, op.x.cols);
    check_prologue(*this, op);
    activation(op.activation);
    reads({.name = "bias", .tensor = &op.bias, .rows = 1, .cols = n, .optional = true});
    reads({.name = "gate", .tensor = &op.gate, .rows = 1, .cols = outputs, .optional = true});
    reads({.name = "residual",
           .tensor = &op.residual,
           .rows = op.x.rows,
           .cols = outputs,
           .optional = true});
    writes({.name = "y",
            .tensor = &op.y,
            .rows = op.x.rows,
            .cols = outputs,
            .in_place = &op.residual});
  }

  void operator()(const RmsNorm& op) {
    reads({"x", &op.x});
    require(static_cast<bool>(op.norm.weight), "norm.weight is missing");
    reads({"norm.weight", &op.norm.weight});
    epsilon(op.norm.eps);
    whole_heads("x", op.x, op.norm.weight.rows * op.norm.weight.cols);
    writes({.name = "y", .tensor = &op.y, .rows = op.x.rows, .cols = op.x.cols, .in_place = &op.x});
  }

  void operator()(const SwiGlu& op) {
    reads({"x", &op.x});
    const int halves = op.up ? 1 : 2;
    whole_heads("x", op.x, halves);
    if (op.up) reads({"up", &op.up, op.x.rows, op.x.cols});
    activation(op.activation);
    writes({"y", &op.y, op.x.rows, op.x.cols / halves});
  }

  void operator()(const SoftCap& op) {
    reads({"x", &op.x});
    require(op.x.cols > 0, "x has 0 columns");
    require(std::isnormal(op.cap) && op.cap > 0, "cap must be positive, not {}", op.cap);
    writes({.name = "y", .tensor = &op.y, .rows = op.x.rows, .cols = op.x.cols, .in_place = &op.x});
  }

  void operator()(const SigmoidGate& op) {
    reads({"x", &op.x});
    require(op.x.cols > 0, "x has 0 columns");
    reads({"gate", &op.gate, op.x.rows, op.x.cols});
    writes({.name = "y", .tensor = &op.y, .rows = op.x.rows, .cols = op.x.cols, .in_place = &op.x});
  }

  void operator()(const Embed& op) {
    matrix("table", op.table);
    require(op.table.uniform(), "table must have one layout, not {}",
            op.table.data().segments.size());
    indices("ids", op.ids, kAny);
    check_rotation(*this, "y", op.y, op.rotation, op.signs);
    writes({"y", &op.y, op.ids.cols, op.table.cols()});
  }

  void operator()(const GatherRows& op) {
    reads({"x", &op.x});
    require(op.x.cols > 0, "x has 0 columns");
    indices("indices", op.indices, kAny);
    writes({"y", &op.y, op.indices.cols, op.x.cols});
  }

  void operator()(const GatherCols& op) {
    reads({"x", &op.x});
    reads({"columns", &op.columns, kAny, kAny, DType::I32});
    require(op.x.cols > 0 && op.columns.rows > 0 && op.columns.cols > 0, "x or columns is empty");
    if (op.orders) reads({"orders", &op.orders, op.x.rows, kAny, DType::I32});
    writes({"y", &op.y, op.x.rows * (op.orders ? op.orders.cols : 1), op.columns.cols});
  }

  void operator()(const Argmax& op) {
    reads({"x", &op.x});
    require(op.x.cols > 0, "x has 0 columns");
    writes({"indices", &op.indices, 1, op.x.rows, DType::I32});
  }

  void operator()(const Sample& op) { check_operands(*this, op); }

  void operator()(const QkNormRope& op) {
    reads({"frequencies", &op.frequencies, 1, kAny, DType::F32});
    const int64_t size = 2 * op.frequencies.cols;
    head_size(size);
    require(std::isfinite(op.magnitude), "magnitude must be finite, not {}", op.magnitude);
    require(op.pairing == RopePairing::Adjacent || op.pairing == RopePairing::Halves,
            "unknown pairing {}", static_cast<int>(op.pairing));
    norm("q_norm.weight", op.q_norm, size);
    norm("k_norm.weight", op.k_norm, size);
    reads({"positions", &op.positions, kAny, kAny, DType::I32});
    require(op.positions.rows > 0 && op.frequencies.cols % op.positions.rows == 0,
            "{} pairs cannot be divided among {} axes", op.frequencies.cols, op.positions.rows);
    writes({"q", &op.q, op.positions.cols});
    whole_heads("q", op.q, size);
    if (!op.k) return require(op.k.cols == 0, "k is missing");
    writes({"k", &op.k, op.positions.cols});
    whole_heads("k", op.k, size);
  }

  void operator()(const KvAppend& op) {
    plain_pages(op.cache);
    const int64_t width = op.cache.kv_heads * op.cache.head_size();
    reads({"k", &op.k, kAny, width});
    reads({"v", &op.v, op.k.rows, width});
    indices("slots", op.slots, op.k.rows);
    if (op.rope) rope_before(op, *op.rope);
    writes(keys_of(op.cache));
    if (!same_view(op.cache.keys, op.cache.values)) return writes(values_of(op.cache));
    require(same_view(op.k, op.v), "v must be k, since the cache's values are its keys");
  }

  void operator()(const Attention& op) {
    const bool packed = op.packed.keys || op.packed.values || op.packed_table;
    if (packed) plain_pages(op.cache);
    coded_pages(op.cache);
    const int64_t heads = queries(op.q, op.cache.head_size(), op.cache.kv_heads);
    require(std::isfinite(op.scale), "scale must be finite, not {}", op.scale);
    check_offsets(*this, op.query_offsets, op.causal, sequences(op));
    if (packed) {
      const Tensor& table = exact_table(op);
      for (const Operand& operand : packed_pages(op.packed, op.cache)) reads(operand);
      reads({"packed_table", &op.packed_table, table.rows, table.cols, DType::I32});
      require(op.exact_pages >= 0, "exact_pages must be at least 0, not {}", op.exact_pages);
    }
    if (op.selected) {
      reads({"selected", &op.selected, op.q.rows, kAny, DType::I32});
      whole_heads("selected", op.selected, lists_of(op));
      require(op.block_pages > 0 && op.block_pages <= kMostBlockPages,
              "block_pages must be 1 to {}, not {}", kMostBlockPages, op.block_pages);
    }
    require(op.window >= 0, "window must be at least 0, not {}", op.window);
    require(op.window == 0 || op.causal, "only causal attention takes a window");
    if (op.sinks) {
      require(!op.lse, "sinks and lse exclude each other");
      reads({"sinks", &op.sinks, 1, heads, DType::F32});
    }
    if (op.mask) {
      require(op.page_table && op.window == 0 && !op.selected,
              "a mask needs page_table, and takes no window or lists");
      reads({"mask", &op.mask, op.q.rows, key_mask_words(op.page_table.cols * op.cache.page_tokens),
             DType::I32});
    }
    if (op.step) decode_step(op, *op.step);
    writes({"y", &op.y, op.q.rows, op.q.cols});
    writes({.name = "lse",
            .tensor = &op.lse,
            .rows = op.q.rows,
            .cols = heads,
            .type = DType::F32,
            .optional = true});
  }

  void operator()(const KvCompress& op) {
    plain_pages(op.cache);
    reads(keys_of(op.cache));
    reads(values_of(op.cache));
    indices("sources", op.sources, kAny);
    indices("targets", op.targets, op.sources.cols);
    for (const Operand& operand : packed_pages(op.packed, op.cache)) writes(operand);
  }

  void operator()(const PageRelevance& op) {
    reads({"bounds", &op.bounds, kAny, kAny, DType::F16});
    whole_heads("bounds", op.bounds, 2);
    head_size(op.bounds.cols / 2);
    require(op.kv_heads > 0, "kv_heads must be positive, not {}", op.kv_heads);
    whole_rows("bounds", op.bounds, op.kv_heads);
    queries(op.q, op.bounds.cols / 2, op.kv_heads);
    page_table(op);
    indices("valid", op.valid, op.q.rows);
    writes({"y", &op.y, op.kv_heads * op.page_table.cols, op.q.rows, DType::F32});
  }

  void operator()(const TopBlocks& op) {
    reads({"scores", &op.scores, kAny, kAny, DType::F32});
    require(op.heads > 0, "heads must be positive, not {}", op.heads);
    if (op.scores.rows > 0) whole_rows("scores", op.scores, op.heads);
    if (op.valid) indices("valid", op.valid, op.scores.cols);
    writes({"y", &op.y, op.scores.cols, kAny, DType::I32});
    whole_heads("y", op.y, op.heads);
    const int64_t k = op.y.cols / op.heads;
    require(op.force_begin >= 0 && op.force_end >= 0 && int64_t{op.force_begin} + op.force_end <= k,
            "cannot force the first {} and the last {} blocks into a list of {}", op.force_begin,
            op.force_end, k);
  }

  void operator()(const ScorePages& op) {
    page_run(op.keys, op.y);
    reads({"q", &op.q, kAny, op.keys.shape.head_size});
    writes({"y", &op.y, op.q.rows, op.keys.tokens()});
  }

  void operator()(const MixPages& op) {
    page_run(op.values, op.y);
    for_values(op.values.shape.format);
    reads({"weights", &op.weights, kAny, op.values.tokens()});
    const int64_t rows = op.weights.rows;
    const int64_t size = op.values.shape.head_size;
    if (op.residual) reads({"residual", &op.residual, rows, size});
    writes({.name = "y", .tensor = &op.y, .rows = rows, .cols = size, .in_place = &op.residual});
  }

  void operator()(const Convolution& op) {
    matrix("weights", op.weights);
    check_operands(*this, op);
  }

  void operator()(const Experts& op) {
    resident("gate_up", op.gate_up);
    resident("down", op.down);
    check_operands(*this, op);
  }

  void operator()(const TransposedLinear& op) {
    matrix("weights", op.weights);
    require(op.weights.uniform(), "weights must have one layout");
    reads({"x", &op.x, kAny, op.weights.rows()});
    writes({"y", &op.y, op.x.rows, op.weights.cols()});
  }

  void operator()(const HeadLinear& op) {
    resident("weights", op.weights);
    check_operands(*this, op);
  }

  /// Those with a file of checks of their own.
  void operator()(const auto& op) { check_operands(*this, op); }

 private:
  static Operand keys_of(const KvPages& cache) {
    return {"cache.keys", &cache.keys, kAny, kAny, DType::F16};
  }
  static Operand values_of(const KvPages& cache) {
    return {"cache.values", &cache.values, cache.keys.rows, cache.keys.cols, DType::F16};
  }

  void matrix(std::string_view name, const Matrix& matrix) const {
    resident(name, matrix);
    require(matrix.experts() == 0, "{} was loaded as experts", name);
  }

  void resident(std::string_view name, const Matrix& matrix) const {
    require(static_cast<bool>(matrix), "{} is missing", name);
    require(matrix.data().backend.get() == &backend_, "{} was loaded on another device", name);
  }

  void head_size(int64_t size) const {
    require(size > 0 && size <= kMaxHeadSize, "the head size must be 1 to {}, not {}", kMaxHeadSize,
            size);
  }

  /// Returns the number of query heads.
  int64_t queries(const Tensor& q, int64_t size, int kv_heads) {
    reads({"q", &q});
    whole_heads("q", q, size);
    const int64_t heads = q.cols / size;
    require(heads % kv_heads == 0, "{} heads are not a multiple of {} KV heads", heads, kv_heads);
    return heads;
  }

  void page_table(const auto& op) {
    reads({"page_table", &op.page_table, kAny, kAny, DType::I32});
    const int64_t sequences = op.page_table.rows;
    require(op.q.rows == 0 || (sequences > 0 && op.page_table.cols > 0),
            "page_table is [{}, {}], which is empty", sequences, op.page_table.cols);
    indices("query_starts", op.query_starts, sequences + 1);
  }

  /// Checks either form of the batch, and returns the number of its sequences.
  int64_t sequences(const Attention& op) {
    if (op.ragged.key_starts || op.ragged.page_starts || op.ragged.pages) {
      require(!op.page_table && !op.lengths, "ragged takes the place of page_table and lengths");
      return check_ragged(*this, op.ragged, op.query_starts);
    }
    page_table(op);
    indices("lengths", op.lengths, op.page_table.rows);
    return op.page_table.rows;
  }

  static void read_constants(Operands& operands, const QkNormRope& rope) {
    operands.reads({"rope.positions", &rope.positions, kAny, kAny, DType::I32});
    operands.reads({"rope.frequencies", &rope.frequencies});
    for (const Norm* norm : {&rope.q_norm, &rope.k_norm}) {
      if (norm->weight) operands.reads({"a norm of rope", &norm->weight});
    }
  }

  void rope_before(const KvAppend& op, const QkNormRope& rope) {
    OpChecker("kv_append: rope", backend_)(rope);
    require(same_view(rope.k, op.k), "rope.k must be k");
    require(2 * rope.frequencies.cols == op.cache.head_size(),
            "rope turns heads of {}, but the cache has heads of {}", 2 * rope.frequencies.cols,
            op.cache.head_size());
    // Run as one, the two ops write while they still read.
    Operands apart = afresh();
    apart.reads({"v", &op.v});
    apart.writes({"k", &op.k});
    read_constants(*this, rope);
    writes({"rope.q", &rope.q});
  }

  void decode_step(const Attention& op, const DecodeStep& step) {
    const auto& [rope, append, value_norm, most_tokens] = step;
    OpChecker("attention: step.rope", backend_)(rope);
    OpChecker("attention: step.append", backend_)(append);
    const KvPages& cache = append.cache;
    require(!append.rope, "step.append takes no rope of its own");
    require(same_view(rope.q, op.q), "step.rope.q must be q");
    require(same_view(rope.k, append.k), "step.rope.k must be step.append.k");
    require(same_view(cache.keys, op.cache.keys) && same_view(cache.values, op.cache.values) &&
                cache.kv_heads == op.cache.kv_heads && cache.page_tokens == op.cache.page_tokens,
            "step.append.cache must be cache");
    require(2 * rope.frequencies.cols == cache.head_size(),
            "step.rope turns heads of {}, but the cache has heads of {}", 2 * rope.frequencies.cols,
            cache.head_size());
    require(most_tokens >= 1, "step.most_tokens must be at least 1, not {}", most_tokens);
    require(most_tokens > 1 || op.query_starts.cols == op.q.rows + 1,
            "a step has {} rows for {} sequences", op.q.rows, op.query_starts.cols - 1);
    // Run as one, the three ops write while they still read.
    Operands apart = afresh();
    apart.reads({"step.append.k", &append.k});
    apart.reads({"q", &op.q});
    apart.norm("step.value_norm", value_norm, cache.head_size());
    const Operand values = {"step.append.v", &append.v};
    value_norm.weight ? apart.writes(values) : apart.reads(values);
    apart.indices("step.append.slots", append.slots, kAny);
    require(rope.positions.rows == 1, "step.rope takes one axis of positions, not {}",
            rope.positions.rows);
    read_constants(apart, rope);
    apart.writes({"y", &op.y});
  }

  kv::PageLayout layout_of(const PageShape& shape) const {
    try {
      return kv::PageLayout(shape);
    } catch (const Error& error) {
      fail("{}: {}", call(), error.what());
    }
  }

  void for_values(const PageFormat& format) const {
    require(holds_values(format), "{} pages hold only keys", name_of(format));
  }

  std::array<Operand, 3> packed_pages(const PackedPages& packed, const KvPages& cache) const {
    const int64_t size = cache.head_size();
    const auto pool = [&](std::string_view name, const Tensor& pages, const PageFormat& format) {
      require(static_cast<bool>(pages), "{} is missing", name);
      const kv::PageLayout layout = layout_of(shape_of(cache, format));
      require(!layout.shares_basis(), "{} cannot share a basis: a pool has no place for it", name);
      whole_rows(name, pages, cache.kv_heads);
      aligned(name, pages, 4);
      return Operand{name, &pages, packed.keys.rows, layout.bytes, DType::U8};
    };
    for_values(packed.value_format);
    return {pool("packed.keys", packed.keys, packed.key_format),
            pool("packed.values", packed.values, packed.value_format),
            {"packed.bounds", &packed.bounds, packed.keys.rows, 2 * size, DType::F16, true}};
  }

  void page_run(const PageRun& run, const Tensor& y) {
    const kv::PageLayout layout = layout_of(run.shape);
    require(!run.pages.empty(), "there are no pages");
    for (const Tensor& page : run.pages) {
      Operands pair = afresh();
      pair.reads({"a page", &page, 1, layout.bytes, DType::U8});
      pair.writes({"y", &y});
      aligned("a page", page, 4);
    }
    if (!layout.shares_basis()) return require(!run.basis, "only svd_shared pages take a basis");
    reads({"basis", &run.basis, int64_t{layout.groups} * layout.format.rank, layout.format.group,
           DType::F16});
    require(is_contiguous(run.basis), "basis must be contiguous");
  }

  void pages(const KvPages& cache) const {
    require(static_cast<bool>(cache.keys), "cache.keys is missing");
    head_size(cache.head_size());
    require(cache.kv_heads > 0, "cache.kv_heads must be positive, not {}", cache.kv_heads);
    require(
        cache.page_tokens >= 16 && std::has_single_bit(static_cast<unsigned>(cache.page_tokens)),
        "cache.page_tokens must be a power of two from 16, not {}", cache.page_tokens);
    const int64_t page_rows = int64_t{cache.kv_heads} * cache.page_tokens;
    require(cache.keys.rows > 0 && cache.keys.rows % page_rows == 0,
            "cache.keys has {} rows, which is not a positive multiple of a page's {}",
            cache.keys.rows, page_rows);
    require(is_contiguous(cache.keys) && is_contiguous(cache.values),
            "the cache must be contiguous, but its {} columns have strides of {} and {}",
            cache.head_size(), cache.keys.stride, cache.values.stride);
  }

  void plain_pages(const KvPages& cache) const {
    require(!is_coded(cache),
            "only attention without compressed pages takes a cache that is coded or scaled");
    pages(cache);
    afresh().reads(keys_of(cache));
  }

  /// Reads a cache of any coding.
  void coded_pages(const KvPages& cache) {
    const bool floats = cache.coding == KvCoding::Float;
    require(floats || cache.coding == KvCoding::E4m3 || cache.coding == KvCoding::Nvfp4,
            "unknown coding {}", static_cast<int>(cache.coding));
    pages(cache);
    const DType half = cache.keys.type == DType::BF16 ? DType::BF16 : DType::F16;
    for (Operand operand : {keys_of(cache), values_of(cache)}) {
      operand.type = floats ? half : DType::U8;
      reads(operand);
    }
    for (const float scale : {cache.key_tensor_scale, cache.value_tensor_scale}) {
      require(std::isfinite(scale), "a tensor scale must be finite, not {}", scale);
    }
    if (cache.coding != KvCoding::Nvfp4) {
      return require(!cache.key_scales && !cache.value_scales, "only an nvfp4 cache takes scales");
    }
    constexpr int kGroup = group_size(Fp4Format::Nvfp4);
    require(cache.head_size() % kGroup == 0,
            "nvfp4 needs a head size that is a multiple of {}, not {}", kGroup, cache.head_size());
    for (const auto& [name, scales] : {std::pair("cache.key_scales", &cache.key_scales),
                                       {"cache.value_scales", &cache.value_scales}}) {
      reads({name, scales, cache.keys.rows, cache.head_size() / kGroup, DType::U8});
      contiguous(name, *scales);
    }
  }

  const Backend& backend_;
};

}  // namespace

std::string_view name_of(const Op& op) { return kNames[op.index()]; }

int64_t rows_of(const Op& op) {
  return std::visit(
      [](const auto& each) {
        if constexpr (requires { each.q.rows; }) {
          return each.q.rows;
        } else if constexpr (requires { each.q.codes; }) {
          return each.q.codes.rows;
        } else if constexpr (requires { each.y.rows; }) {
          return each.y.rows;
        } else if constexpr (requires { each.targets; }) {
          return each.targets.cols;
        } else if constexpr (requires { each.k; }) {
          return each.k.rows;
        } else {
          return each.x.rows;
        }
      },
      op);
}

std::vector<Op> ops_of(const DecodeStep& step) {
  const auto& [rope, append, value_norm, most_tokens] = step;
  if (!value_norm.weight) return {rope, append};
  return {RmsNorm{append.v, append.v, value_norm}, rope, append};
}

void check_op(const Op& op, const Backend& backend) {
  std::visit(OpChecker(name_of(op), backend), op);
}

}  // namespace packdot
