// Packed matrices made from the rows and columns of others.
#include <algorithm>
#include <functional>

#include "core/check.h"
#include "core/math.h"
#include "formats/quantizers.h"
#include "formats/slices.h"

namespace packdot {
namespace {

bool have_one_multiplier(std::span<const PackedMatrix> parts) {
  return std::ranges::count(parts, parts[0].multiplier, &PackedMatrix::multiplier) ==
         std::ssize(parts);
}

/// A multiplier that all share stays a field of the result, so it must stay out of the rows.
RowSource unscaled_rows(std::span<const PackedMatrix> parts) {
  check(!parts.empty(), "there are no matrices to stack");
  const bool shared = have_one_multiplier(parts);
  std::vector<PackedMatrix> plain(parts.begin(), parts.end());
  for (PackedMatrix& part : plain) {
    const bool alike = shared && part.scale_type == parts[0].scale_type &&
                       without_arrays(part).zero_type == without_arrays(parts[0]).zero_type;
    check(part.format == parts[0].format && (alike || takes_row_scales(part.format)),
          "matrices of different types or multipliers cannot be stacked");
    if (shared) part.multiplier = 1;
  }
  return RowSource(std::move(plain));
}

PackedMatrix copy_rows(std::span<const PackedMatrix> parts, int64_t count, int threads,
                       const std::function<int64_t(int64_t)>& source_of) {
  const RowSource source = unscaled_rows(parts);
  PackedMatrix like = without_arrays(parts.front());
  like.rows = count;
  if (!have_one_multiplier(parts)) like.multiplier = 1;
  if (!stores_row_scales(like) && takes_row_scales(like.format) && source.has_row_scales())
    like.scale_type = DType::F32;
  return build_matrix(like, threads, [&](Layout) -> RowMaker {
    return [&](int64_t row, UnpackedRow& out) { source.unpack(source_of(row), out); };
  });
}

void copy_cols(Layout layout, const UnpackedRow& from, const ColumnRun& run, int64_t at,
               UnpackedRow& to) {
  const Scheme& scheme = scheme_of(layout.scheme);
  const auto copy = [&](auto array, int64_t cols_in_item, int64_t item_size = 1) {
    std::copy_n((from.*array).begin() + run.first / cols_in_item * item_size,
                ceil_div(run.count, cols_in_item) * item_size,
                (to.*array).begin() + at / cols_in_item * item_size);
  };
  to.row_scale = from.row_scale;
  if (scheme.scale == ScaleKind::None) return copy(&UnpackedRow::codes, 1, scheme.bits / 8);
  copy(&UnpackedRow::codes, layout.group, layout.group);
  if (scheme.has_grid()) copy(&UnpackedRow::indices, scheme.grid.width);
  copy(&UnpackedRow::scales, layout.group);
  copy(&UnpackedRow::offsets, layout.group);
  if (!scheme.has_supers()) return;
  copy(&UnpackedRow::super_scales, kSuperGroup);
  copy(&UnpackedRow::super_offsets, kSuperGroup);
}

bool keeps_rows_together(const PackedMatrix& matrix) {
  const Format format = matrix.format;
  const FormatInfo& info = format_info(format);
  return (info.gguf_id >= 0 || info.has_groups) && format != Format::Q4_ZP_T && !matrix.transposed;
}

void check_run(std::string_view what, int64_t first, int64_t count, int64_t extent) {
  check(first >= 0 && count > 0 && count <= extent - first,
        "cannot take {} {} from {} on, out of {}", count, what, first, extent);
}

}  // namespace

PackedMatrix slice_rows(const PackedMatrix& matrix, int64_t first, int64_t count, int threads) {
  validate(matrix);
  check_run("rows", first, count, matrix.rows);
  if (count == matrix.rows) return matrix;
  if (!keeps_rows_together(matrix)) {
    return copy_rows({&matrix, 1}, count, threads, [&](int64_t row) { return first + row; });
  }
  PackedMatrix slice = matrix;
  slice.rows = count;
  for (std::span<const std::byte>* array : {&slice.data, &slice.scales, &slice.zeros}) {
    const size_t row_bytes = array->size() / matrix.rows;
    *array = array->subspan(first * row_bytes, count * row_bytes);
  }
  return slice;
}

PackedMatrix gather_rows(const PackedMatrix& matrix, std::span<const int64_t> rows, int threads) {
  return copy_rows({&matrix, 1}, std::ssize(rows), threads, [&](int64_t i) { return rows[i]; });
}

PackedMatrix stack_rows(std::span<const PackedMatrix> parts) {
  int64_t rows = 0;
  for (const PackedMatrix& part : parts) rows += part.rows;
  return copy_rows(parts, rows, 0, std::identity());
}

int64_t column_step(const PackedMatrix& matrix) {
  return format_info(matrix.format).has_groups ? matrix.group
                                               : format_info(matrix.format).block_elements;
}

PackedMatrix gather_cols(const PackedMatrix& matrix, std::span<const ColumnRun> runs, int threads) {
  const RowSource source = unscaled_rows({&matrix, 1});
  const int64_t step = column_step(matrix);
  PackedMatrix like = without_arrays(matrix);
  like.cols = 0;
  for (const auto& [first, count] : runs) {
    check_run("columns", first, count, matrix.cols);
    for (const int64_t cut : {like.cols, first, first + count}) {
      check(cut % step == 0 || cut == matrix.cols,
            "a {} matrix can be cut only at multiples of {} columns, not at {}",
            format_info(matrix.format).name, step, cut);
    }
    like.cols += count;
  }
  return build_matrix(like, threads, [&](Layout layout) -> RowMaker {
    return [&, layout, whole = UnpackedRow(layout, matrix.cols)](int64_t row,
                                                                 UnpackedRow& out) mutable {
      source.unpack(row, whole);
      int64_t at = 0;
      for (const ColumnRun& run : runs) {
        copy_cols(layout, whole, run, at, out);
        at += run.count;
      }
    };
  });
}

PackedMatrix slice_cols(const PackedMatrix& matrix, int64_t first, int64_t count, int threads) {
  const ColumnRun run = {first, count};
  return gather_cols(matrix, {&run, 1}, threads);
}

}  // namespace packdot
