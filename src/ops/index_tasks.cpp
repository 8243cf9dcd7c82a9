#include "ops/index_tasks.h"

#include <algorithm>
#include <array>

#include "core/floats.h"
#include "formats/fp4.h"
#include "formats/index_blocks.h"
#include "formats/scale_grid.h"

namespace packdot {
namespace {

constexpr int kQuad = ScaleGrid::kQuad;

using Vector = std::array<float, kIndexSize>;

/// The sum of `count` heads of a row, every `step`-th from head `first` on, padded with zeros.
Vector sum_of_heads(const Tensor& x, int64_t row, int64_t size, int64_t first, int64_t count = 1,
                    int64_t step = 1) {
  const std::byte* const values = x.row(row);
  const DType type = x.type;
  Vector sum = {};
  // Starting from the first head keeps the sign of a zero.
  for (int64_t d = 0; d < size; ++d) sum[d] = load_float(values, type, first * size + d);
  for (int64_t head = first + step; head < first + count * step; head += step) {
    for (int64_t d = 0; d < size; ++d) sum[d] += load_float(values, type, head * size + d);
  }
  return sum;
}

void store(const Vector& values, const IndexFormat& format, float tensor_scale,
           const IndexVectors& to, int64_t row, int64_t head) {
  std::array<std::byte, scales_per_vector(Fp4Format::Nvfp4)> scales;
  quantize_fp4(format.elements, values, tensor_scale, to.codes.row(row) + head * kIndexBytes,
               scales.data());
  const ScaleGrid grid(to.scales, format, to.codes.rows);
  for (int i = 0; i < grid.quads(); ++i) {
    std::copy_n(&scales[i * kQuad], kQuad, grid.quad(row, head, i));
  }
}

/// Zeroes the rest of one head's last tile.
void clear_padding(const ScaleGrid& grid, int64_t rows, int64_t head) {
  for (int64_t row = rows; row % kBlockTokens != 0; ++row) {
    for (int i = 0; i < grid.quads(); ++i) std::fill_n(grid.quad(row, head, i), kQuad, std::byte());
  }
}

const Tensor& public_side(const ReorderScales& op) {
  return op.format.layout == ScaleLayout::Public ? op.y : op.x;
}

}  // namespace

int64_t count_tasks(const IndexQuantize& op) { return op.x.rows; }

void run_task(const IndexQuantize& op, int64_t task) {
  const int64_t size = op.x.cols / (op.y.heads() * op.summed);
  for (int64_t head = 0; head < op.y.heads(); ++head) {
    const int64_t first = (head - head % op.parts) * op.summed + head % op.parts;
    store(sum_of_heads(op.x, task, size, first, op.summed, op.parts), op.format, op.tensor_scale,
          op.y, task, head);
    if (task + 1 == op.x.rows && op.format.layout == ScaleLayout::Preordered) {
      clear_padding({op.y.scales, op.format, op.x.rows}, op.x.rows, head);
    }
  }
}

int64_t count_tasks(const IndexAppend& op) { return op.k.rows; }

void run_task(const IndexAppend& op, int64_t task) {
  const IndexPages& index = op.index;
  const int64_t slot = op.slots.row<int32_t>(0)[task];
  if (slot < 0 || slot >= index.pages() * kBlockTokens) return;
  const IndexBlocks blocks(index, op.format);
  for (int64_t head = 0; head < index.heads; ++head) {
    store(sum_of_heads(op.k, task, op.k.cols / index.heads, head), op.format, op.tensor_scale,
          blocks[slot / kBlockTokens * index.heads + head], slot % kBlockTokens, 0);
  }
}

int64_t count_tasks(const ReorderScales& op) {
  return ceil_div(public_side(op).rows, kBlockTokens);
}

void run_task(const ReorderScales& op, int64_t task) {
  const bool to_public = op.format.layout == ScaleLayout::Public;
  const int64_t rows = public_side(op).rows;
  const int64_t heads = public_side(op).cols / scales_per_vector(op.format.elements);
  const ScaleGrid from(
      op.x, {op.format.elements, to_public ? ScaleLayout::Preordered : ScaleLayout::Public}, rows);
  const ScaleGrid to(op.y, op.format, rows);
  const int64_t end = std::min(rows, (task + 1) * kBlockTokens);
  for (int64_t head = 0; head < heads; ++head) {
    for (int64_t row = task * kBlockTokens; row < end; ++row) {
      for (int i = 0; i < to.quads(); ++i) {
        std::copy_n(from.quad(row, head, i), kQuad, to.quad(row, head, i));
      }
    }
    if (!to_public) clear_padding(to, end, head);
  }
}

}  // namespace packdot
