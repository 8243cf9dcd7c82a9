#include "formats/rows.h"

#include "core/check.h"
#include "formats/codec.h"

namespace packdot {
namespace {

PackedMatrix copy_rows(std::span<const PackedMatrix> parts, int64_t first, int64_t count,
                       int threads) {
  const PackedMatrix& model = parts.front();
  std::vector<PackedMatrix> plain(parts.begin(), parts.end());
  for (PackedMatrix& part : plain) {
    check(part.format == model.format && part.multiplier == model.multiplier,
          "matrices of different types or multipliers cannot be stacked");
    part.multiplier = 1;
  }
  const RowSource source(std::move(plain));
  PackedMatrix copy = build_matrix(
      model.format, count, model.cols, {model.group, threads}, [&](Layout layout) -> RowMaker {
        check(layout == source.layout(), "only f16 scales and 4-bit zero points can be copied");
        return [&](int64_t row, UnpackedRow& out) { source.unpack(first + row, out); };
      });
  copy.multiplier = model.multiplier;
  return copy;
}

bool keeps_rows_together(const PackedMatrix& matrix) {
  return format_info(matrix.format).gguf_id >= 0 && !matrix.transposed;
}

}  // namespace

PackedMatrix slice_rows(const PackedMatrix& matrix, int64_t first, int64_t count, int threads) {
  if (count == matrix.rows) return matrix;
  if (!keeps_rows_together(matrix)) return copy_rows({&matrix, 1}, first, count, threads);
  const size_t row_bytes = packed_bytes(matrix.format, 1, matrix.cols);
  PackedMatrix slice = matrix;
  slice.rows = count;
  slice.data = matrix.data.subspan(first * row_bytes, count * row_bytes);
  return slice;
}

PackedMatrix stack_rows(std::span<const PackedMatrix> parts) {
  int64_t rows = 0;
  for (const PackedMatrix& part : parts) rows += part.rows;
  return copy_rows(parts, 0, rows, 1);
}

}  // namespace packdot
