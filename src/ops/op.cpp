#include "ops/op.h"

#include <array>
#include <bit>
#include <variant>

#include "formats/kv/layout.h"
#include "ops/backend.h"
#include "ops/operands.h"

namespace packdot {
namespace {

constexpr std::array<std::string_view, std::variant_size_v<Op>> kNames = {
    "linear",         "rms_norm",     "swiglu",      "embed",     "gather_rows",
    "argmax",         "qk_norm_rope", "kv_append",   "attention", "kv_compress",
    "page_relevance", "top_blocks",   "score_pages", "mix_pages"};

/// One overload for each op.
class OpChecker : Operands {
 public:
  OpChecker(std::string_view name, const Backend& backend) : Operands(name), backend_(backend) {}

  void operator()(const Linear& op) {
    matrix("weights", op.weights);
    const int64_t n = op.weights.rows();
    const int64_t outputs = op.swiglu ? n / 2 : n;
    require(!op.swiglu || n % 2 == 0, "swiglu needs an even number of weight rows, not {}", n);
    require(!op.swiglu || op.weights.uniform(), "swiglu needs weights of one layout, not {}",
            op.weights.data().segments.size());
    reads({"x", &op.x, kAny, op.weights.cols()});
    norm("norm.weight", op.norm, op.x.cols);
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
    norm("norm.weight", op.norm, kAny);
    whole_heads("x", op.x, op.norm.weight.cols);
    writes({.name = "y", .tensor = &op.y, .rows = op.x.rows, .cols = op.x.cols, .in_place = &op.x});
  }

  void operator()(const SwiGlu& op) {
    reads({"x", &op.x});
    whole_heads("x", op.x, 2);
    writes({"y", &op.y, op.x.rows, op.x.cols / 2});
  }

  void operator()(const Embed& op) {
    matrix("table", op.table);
    require(op.table.uniform(), "table must have one layout, not {}",
            op.table.data().segments.size());
    indices("ids", op.ids, kAny);
    writes({"y", &op.y, op.ids.cols, op.table.cols()});
  }

  void operator()(const GatherRows& op) {
    reads({"x", &op.x});
    require(op.x.cols > 0, "x has 0 columns");
    indices("indices", op.indices, kAny);
    writes({"y", &op.y, op.indices.cols, op.x.cols});
  }

  void operator()(const Argmax& op) {
    reads({"x", &op.x});
    require(op.x.cols > 0, "x has 0 columns");
    writes({"indices", &op.indices, 1, op.x.rows, DType::I32});
  }

  void operator()(const QkNormRope& op) {
    reads({"frequencies", &op.frequencies, 1, kAny, DType::F32});
    const int64_t size = 2 * op.frequencies.cols;
    head_size(size);
    require(std::isfinite(op.magnitude), "magnitude must be finite, not {}", op.magnitude);
    require(op.pairing == RopePairing::Adjacent || op.pairing == RopePairing::Halves,
            "unknown pairing {}", static_cast<int>(op.pairing));
    norm("q_norm.weight", op.q_norm, size);
    norm("k_norm.weight", op.k_norm, size);
    indices("positions", op.positions, kAny);
    writes({"q", &op.q, op.positions.cols});
    writes({"k", &op.k, op.positions.cols});
    whole_heads("q", op.q, size);
    whole_heads("k", op.k, size);
  }

  void operator()(const KvAppend& op) {
    pages(op.cache);
    const int64_t width = op.cache.kv_heads * op.cache.head_size();
    reads({"k", &op.k, kAny, width});
    reads({"v", &op.v, op.k.rows, width});
    indices("slots", op.slots, op.k.rows);
    writes(keys_of(op.cache));
    writes(values_of(op.cache));
  }

  void operator()(const Attention& op) {
    pages(op.cache);
    reads(keys_of(op.cache));
    reads(values_of(op.cache));
    const int64_t heads = ragged_batch(op, op.cache.head_size(), op.cache.kv_heads);
    require(std::isfinite(op.scale), "scale must be finite, not {}", op.scale);
    indices("lengths", op.lengths, op.page_table.rows);
    if (op.packed.keys || op.packed.values || op.packed_table) {
      for (const Operand& operand : packed_pages(op.packed, op.cache)) reads(operand);
      reads({"packed_table", &op.packed_table, op.page_table.rows, op.page_table.cols, DType::I32});
      require(op.exact_pages >= 0, "exact_pages must be at least 0, not {}", op.exact_pages);
    }
    if (op.selected) {
      reads({"selected", &op.selected, op.q.rows, kAny, DType::I32});
      whole_heads("selected", op.selected, op.cache.kv_heads);
    }
    writes({"y", &op.y, op.q.rows, op.q.cols});
    writes({.name = "lse",
            .tensor = &op.lse,
            .rows = op.q.rows,
            .cols = heads,
            .type = DType::F32,
            .optional = true});
  }

  void operator()(const KvCompress& op) {
    pages(op.cache);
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
    ragged_batch(op, op.bounds.cols / 2, op.kv_heads);
    indices("valid", op.valid, op.q.rows);
    writes({"y", &op.y, op.kv_heads * op.page_table.cols, op.q.rows, DType::F32});
  }

  void operator()(const TopBlocks& op) {
    reads({"scores", &op.scores, kAny, kAny, DType::F32});
    require(op.heads > 0, "heads must be positive, not {}", op.heads);
    whole_rows("scores", op.scores, op.heads);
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

 private:
  static Operand keys_of(const KvPages& cache) {
    return {"cache.keys", &cache.keys, kAny, kAny, DType::F16};
  }
  static Operand values_of(const KvPages& cache) {
    return {"cache.values", &cache.values, cache.keys.rows, cache.keys.cols, DType::F16};
  }

  void matrix(std::string_view name, const Matrix& matrix) const {
    require(static_cast<bool>(matrix), "{} is missing", name);
    require(matrix.data().backend.get() == &backend_, "{} was loaded on another device", name);
  }

  void indices(std::string_view name, const Tensor& tensor, int64_t count) {
    reads({name, &tensor, 1, count, DType::I32});
  }

  void norm(std::string_view name, const Norm& norm, int64_t size) {
    if (!norm.weight) return;
    reads({name, &norm.weight, 1, size});
    require(std::isfinite(norm.eps) && norm.eps >= 0, "eps must be finite and at least 0, not {}",
            norm.eps);
  }

  void head_size(int64_t size) const {
    require(size > 0 && size <= kMaxHeadSize, "the head size must be 1 to {}, not {}", kMaxHeadSize,
            size);
  }

  void whole_heads(std::string_view name, const Tensor& tensor, int64_t size) const {
    require(size > 0 && tensor.cols > 0 && tensor.cols % size == 0,
            "{} has {} columns, which is not a positive multiple of {}", name, tensor.cols, size);
  }

  void whole_rows(std::string_view name, const Tensor& tensor, int64_t count) const {
    require(tensor.rows > 0 && tensor.rows % count == 0,
            "{} has {} rows, which is not a positive multiple of {}", name, tensor.rows, count);
  }

  /// Checks q, page_table and query_starts, and returns the number of query heads.
  int64_t ragged_batch(const auto& op, int64_t size, int kv_heads) {
    reads({"q", &op.q});
    whole_heads("q", op.q, size);
    const int64_t heads = op.q.cols / size;
    require(heads % kv_heads == 0, "{} heads are not a multiple of {} KV heads", heads, kv_heads);
    reads({"page_table", &op.page_table, kAny, kAny, DType::I32});
    const int64_t sequences = op.page_table.rows;
    require(op.q.rows == 0 || (sequences > 0 && op.page_table.cols > 0),
            "page_table is [{}, {}], which is empty", sequences, op.page_table.cols);
    indices("query_starts", op.query_starts, sequences + 1);
    return heads;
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

  void word_aligned(std::string_view name, const Tensor& pages) const {
    const uintptr_t start = reinterpret_cast<uintptr_t>(pages.memory) + pages.offset;
    require(start % 4 == 0 && (pages.rows <= 1 || pages.stride % 4 == 0),
            "{} at {:#x} with a stride of {} is not aligned to 4 bytes", name, start, pages.stride);
  }

  std::array<Operand, 3> packed_pages(const PackedPages& packed, const KvPages& cache) const {
    const int64_t size = cache.head_size();
    const auto pool = [&](std::string_view name, const Tensor& pages, const PageFormat& format) {
      require(static_cast<bool>(pages), "{} is missing", name);
      const kv::PageLayout layout = layout_of(shape_of(cache, format));
      require(!layout.shares_basis(), "{} cannot share a basis: a pool has no place for it", name);
      whole_rows(name, pages, cache.kv_heads);
      word_aligned(name, pages);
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
      Operands pair(call());
      pair.reads({"a page", &page, 1, layout.bytes, DType::U8});
      pair.writes({"y", &y});
      word_aligned("a page", page);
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

  const Backend& backend_;
};

}  // namespace

std::string_view name_of(const Op& op) { return kNames[op.index()]; }

int64_t rows_of(const Op& op) {
  return std::visit(
      [](const auto& each) {
        if constexpr (requires { each.q.rows; }) {
          return each.q.rows;
        } else if constexpr (requires { each.targets; }) {
          return each.targets.cols;
        } else if constexpr (requires { each.y; }) {
          return each.y.rows;
        } else if constexpr (requires { each.k; }) {
          return each.k.rows;
        } else {
          return each.x.rows;
        }
      },
      op);
}

void check_op(const Op& op, const Backend& backend) {
  std::visit(OpChecker(name_of(op), backend), op);
}

}  // namespace packdot
