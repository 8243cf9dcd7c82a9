#include "ops/op.h"

#include <array>
#include <bit>
#include <variant>

#include "ops/backend.h"
#include "ops/operands.h"

namespace packdot {
namespace {

constexpr std::array<std::string_view, std::variant_size_v<Op>> kNames = {
    "linear", "rms_norm",     "swiglu",    "embed",    "gather_rows",
    "argmax", "qk_norm_rope", "kv_append", "attention"};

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
    reads({"q", &op.q});
    whole_heads("q", op.q, op.cache.head_size());
    const int64_t heads = op.q.cols / op.cache.head_size();
    require(heads % op.cache.kv_heads == 0, "{} heads are not a multiple of {} KV heads", heads,
            op.cache.kv_heads);
    require(std::isfinite(op.scale), "scale must be finite, not {}", op.scale);
    reads({"page_table", &op.page_table, kAny, kAny, DType::I32});
    const int64_t sequences = op.page_table.rows;
    require(op.q.rows == 0 || (sequences > 0 && op.page_table.cols > 0),
            "page_table is [{}, {}], which is empty", sequences, op.page_table.cols);
    indices("query_starts", op.query_starts, sequences + 1);
    indices("lengths", op.lengths, sequences);
    writes({"y", &op.y, op.q.rows, op.q.cols});
    writes({.name = "lse",
            .tensor = &op.lse,
            .rows = op.q.rows,
            .cols = heads,
            .type = DType::F32,
            .optional = true});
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
        if constexpr (requires { each.y; }) {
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
