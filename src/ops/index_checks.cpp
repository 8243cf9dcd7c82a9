#include "ops/index_checks.h"

#include "ops/op.h"

#include <array>
#include <cmath>
#include <vector>

#include "core/math.h"

namespace packdot {
namespace {

void check_format(const Operands& operands, const IndexFormat& format) {
  operands.require(format.elements == Fp4Format::Mxfp4 || format.elements == Fp4Format::Nvfp4,
                   "unknown FP4 format {}", static_cast<int>(format.elements));
  operands.require(format.layout == ScaleLayout::Public || format.layout == ScaleLayout::Preordered,
                   "unknown scale layout {}", static_cast<int>(format.layout));
}

void check_layout(const Operands& operands, std::string_view name, const Tensor& tensor,
                  int alignment) {
  operands.contiguous(name, tensor);
  operands.aligned(name, tensor, alignment);
}

Operand scales_operand(const Operands& operands, std::string_view name, const Tensor& scales,
                       const IndexFormat& format, int64_t rows, int64_t heads) {
  const ScalesShape shape = scales_shape(format, rows, heads);
  const Operand operand = {name, &scales, shape.rows, shape.cols, DType::U8};
  operands.afresh().reads(operand);
  check_layout(operands, name, scales, format.layout == ScaleLayout::Public ? 4 : 16);
  return operand;
}

/// The two operands, for the caller to read or write.
std::array<Operand, 2> vectors(const Operands& operands, std::array<std::string_view, 2> names,
                               const IndexVectors& all, const IndexFormat& format, int64_t rows) {
  check_format(operands, format);
  operands.require(!all.fp8, "{} cannot be FP8, which is only for queries to be scored", names[0]);
  const Operand codes = {names[0], &all.codes, rows, kAny, DType::U8};
  operands.afresh().reads(codes);
  operands.whole_heads(codes.name, all.codes, kIndexBytes);
  check_layout(operands, codes.name, all.codes, 16);
  return {codes,
          scales_operand(operands, names[1], all.scales, format, all.codes.rows, all.heads())};
}

Operand joined_pages(const Operands& operands, const IndexPages& index, const IndexFormat& format) {
  check_format(operands, format);
  operands.require(!index.keys.codes && !index.keys.scales,
                   "index.keys and index.joined exclude each other");
  const int bytes = kBlockTokens * (kIndexBytes + scales_per_vector(format.elements));
  const Operand joined = {"index.joined", &index.joined, kAny, bytes, DType::U8};
  operands.afresh().reads(joined);
  operands.aligned(joined.name, index.joined, 16);
  operands.require(index.joined.rows % index.heads == 0,
                   "index.joined has {} rows, which are no whole pages of {} heads",
                   index.joined.rows, index.heads);
  return joined;
}

std::vector<Operand> pages(const Operands& operands, const IndexPages& index,
                           const IndexFormat& format) {
  const Tensor& codes = index.keys.codes;
  operands.require(index.heads > 0, "index.heads must be positive, not {}", index.heads);
  if (index.is_joined()) return {joined_pages(operands, index, format)};
  operands.require(codes.cols == kIndexBytes, "an index key must have {} bytes, not {}",
                   kIndexBytes, codes.cols);
  operands.require(codes.rows % (int64_t{index.heads} * kBlockTokens) == 0,
                   "the index has {} rows, which are no whole pages of {} heads and {} tokens",
                   codes.rows, index.heads, kBlockTokens);
  const std::array both =
      vectors(operands, {"index.keys.codes", "index.keys.scales"}, index.keys, format, kAny);
  return {both.begin(), both.end()};
}

void check_queries(Operands& operands, const IndexVectors& q, const IndexFormat& format) {
  if (!q.fp8) {
    for (const Operand& each : vectors(operands, {"q.codes", "q.scales"}, q, format, kAny))
      operands.reads(each);
    return;
  }
  operands.require(!q.scales, "FP8 queries take no q.scales");
  operands.reads({"q.codes", &q.codes, kAny, kAny, DType::U8});
  operands.whole_heads("q.codes", q.codes, kIndexSize);
  check_layout(operands, "q.codes", q.codes, 16);
}

/// For the values of `heads` vectors, which are to be quantised.
void check_source(const Operands& operands, std::string_view name, const Tensor& x, int64_t heads,
                  const auto& op) {
  operands.whole_heads(name, x, heads);
  operands.require(x.cols / heads <= kIndexSize, "the head size must be 1 to {}, not {}",
                   kIndexSize, x.cols / heads);
  operands.require(std::isfinite(op.tensor_scale) && op.tensor_scale > 0,
                   "tensor_scale must be finite and positive, not {}", op.tensor_scale);
  operands.require(op.format.elements == Fp4Format::Nvfp4 || op.tensor_scale == 1,
                   "mxfp4 takes no tensor_scale, but it is {}", op.tensor_scale);
}

void check_totals(std::string_view name, std::span<const int32_t> totals, const HostBatch& batch) {
  const size_t count = batch.query_starts.size();
  check(totals.size() == count, "{} has {} totals, but {} has {}", name, totals.size(),
        batch.names[0], count);
  check(totals[0] == 0, "{} must start at 0, not {}", name, totals[0]);
  for (size_t s = 1; s < count; ++s) {
    check(totals[s] >= totals[s - 1], "{} decreases from {} to {} in sequence {}", name,
          totals[s - 1], totals[s], s - 1);
  }
}

}  // namespace

void check_operands(Operands& operands, const IndexQuantize& op) {
  operands.reads({"x", &op.x});
  for (const Operand& y : vectors(operands, {"y.codes", "y.scales"}, op.y, op.format, op.x.rows)) {
    operands.writes(y);
  }
  operands.require(op.summed > 0, "summed must be positive, not {}", op.summed);
  operands.require(op.parts > 0 && op.y.heads() % op.parts == 0,
                   "{} vectors are no whole heads of {} parts", op.y.heads(), op.parts);
  check_source(operands, "x", op.x, op.y.heads() * op.summed, op);
}

void check_operands(Operands& operands, const IndexAppend& op) {
  operands.reads({"k", &op.k});
  operands.indices("slots", op.slots, op.k.rows);
  for (const Operand& each : pages(operands, op.index, op.format)) operands.writes(each);
  check_source(operands, "k", op.k, op.index.heads, op);
}

void check_operands(Operands& operands, const ReorderScales& op) {
  check_format(operands, op.format);
  const bool to_public = op.format.layout == ScaleLayout::Public;
  const Tensor& plain = to_public ? op.y : op.x;
  const Operand any = {to_public ? "y" : "x", &plain, kAny, kAny, DType::U8};
  operands.afresh().reads(any);
  const int scales = scales_per_vector(op.format.elements);
  operands.whole_heads(any.name, plain, scales);
  const auto side = [&](std::string_view name, const Tensor& tensor) {
    const ScaleLayout layout = &tensor == &plain ? ScaleLayout::Public : ScaleLayout::Preordered;
    return scales_operand(operands, name, tensor, {op.format.elements, layout}, plain.rows,
                          plain.cols / scales);
  };
  operands.reads(side("x", op.x));
  operands.writes(side("y", op.y));
}

void check_operands(Operands& operands, const BlockScores& op) {
  check_queries(operands, op.q, op.format);
  for (const Operand& each : pages(operands, op.index, op.format)) operands.reads(each);
  const int64_t heads = op.q.heads();
  const int64_t queries = op.q.codes.rows;
  operands.require(heads % op.index.heads == 0, "{} query heads are not a multiple of {} key heads",
                   heads, op.index.heads);
  check_offsets(operands, op.query_offsets, op.causal,
                check_ragged(operands, op.ragged, op.query_starts));
  operands.writes({"y", &op.y, kAny, queries, DType::F32});
  operands.require(op.y.rows % heads == 0, "y has {} rows, which is not a multiple of {} heads",
                   op.y.rows, heads);
  if (op.valid) operands.writes({"valid", &op.valid, 1, queries, DType::I32});
}

void check_operands(Operands& operands, const IndexScores& op) {
  operands.reads({"keys", &op.keys, kAny, kAny, DType::F16});
  operands.contiguous("keys", op.keys);
  operands.whole_rows("keys", op.keys, kBlockTokens);
  operands.require(op.keys.cols <= kMaxIndexHeadSize, "the head size must be 1 to {}, not {}",
                   kMaxIndexHeadSize, op.keys.cols);
  operands.reads({"q", &op.q});
  operands.whole_heads("q", op.q, op.keys.cols);
  operands.require(op.pooled == 0 || (op.pooled > 0 && 8 % op.pooled == 0),
                   "pooled must be 0, 1, 2, 4 or 8, not {}", op.pooled);
  check_ragged(operands, op.ragged, op.query_starts);
  operands.writes({"y", &op.y, kAny, op.q.rows, DType::F32});
  operands.whole_rows("y", op.y, op.pooled > 0 ? 1 : op.q.cols / op.keys.cols);
}

void check_operands(Operands& operands, const BlockMask& op) {
  operands.reads({"blocks", &op.blocks, kAny, kAny, DType::I32});
  operands.indices("valid", op.valid, op.blocks.rows);
  operands.require(op.block_tokens > 0 && 32 % op.block_tokens == 0,
                   "block_tokens must be a power of two up to 32, not {}", op.block_tokens);
  operands.writes({"y", &op.y, op.blocks.rows, kAny, DType::I32});
  operands.require(op.y.cols > 0, "y has 0 columns");
}

int64_t check_ragged(Operands& operands, const RaggedPages& ragged, const Tensor& query_starts) {
  operands.indices("query_starts", query_starts, kAny);
  operands.require(query_starts.cols > 0, "query_starts is empty");
  operands.indices("ragged.key_starts", ragged.key_starts, query_starts.cols);
  operands.indices("ragged.page_starts", ragged.page_starts, query_starts.cols);
  operands.indices("ragged.pages", ragged.pages, kAny);
  return query_starts.cols - 1;
}

void check_offsets(Operands& operands, const Tensor& offsets, bool causal, int64_t sequences) {
  if (!offsets) return;
  operands.require(causal, "query_offsets needs causal");
  operands.indices("query_offsets", offsets, sequences);
}

void check_batch(const HostBatch& batch) {
  const size_t count = batch.query_starts.size();
  const auto& [queries_name, keys_name, entries_name, pages_name] = batch.names;
  check(count > 0, "{} is empty", queries_name);
  check(batch.page_tokens > 0, "page_tokens must be positive, not {}", batch.page_tokens);
  check_totals(queries_name, batch.query_starts, batch);
  check_totals(keys_name, batch.key_starts, batch);
  check_totals(entries_name, batch.page_starts, batch);
  check(batch.query_starts.back() <= batch.queries, "{} ends at {}, but q has {} rows",
        queries_name, batch.query_starts.back(), batch.queries);
  check(batch.page_starts.back() <= std::ssize(batch.pages), "{} ends at {}, but {} has {} entries",
        entries_name, batch.page_starts.back(), pages_name, batch.pages.size());
  for (size_t s = 0; s + 1 < count; ++s) {
    const auto of = [&](std::span<const int32_t> totals) { return totals[s + 1] - totals[s]; };
    const int64_t keys = of(batch.key_starts);
    check(of(batch.query_starts) <= batch.most_queries,
          "sequence {} has {} queries, above the bound of {}", s, of(batch.query_starts),
          batch.most_queries);
    check(keys <= batch.most_keys, "sequence {} has {} keys, above the bound of {}", s, keys,
          batch.most_keys);
    const int64_t needed = ceil_div(keys, batch.page_tokens);
    check(of(batch.page_starts) >= needed, "sequence {} has {} pages, but its {} keys need {}", s,
          of(batch.page_starts), keys, needed);
    for (const int32_t page : batch.pages.subspan(batch.page_starts[s], needed)) {
      check(page >= 0 && page < batch.pool_pages,
            "sequence {} names page {}, outside the pool of {}", s, page, batch.pool_pages);
    }
  }
}

}  // namespace packdot
