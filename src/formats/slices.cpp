// Packed matrices made from the rows and columns of others.
#include <algorithm>
#include <cmath>
#include <functional>

#include "core/check.h"
#include "core/math.h"
#include "formats/quantizers.h"
#include "formats/scales.h"

namespace packdot {
namespace {

/// The multiplier stays a field of the result, so it must stay out of the rows.
RowSource unscaled_rows(std::span<const PackedMatrix> parts) {
  check(!parts.empty(), "there are no matrices to stack");
  std::vector<PackedMatrix> plain(parts.begin(), parts.end());
  for (PackedMatrix& part : plain) {
    check(part.format == parts[0].format && part.multiplier == parts[0].multiplier &&
              part.scale_type == parts[0].scale_type &&
              without_arrays(part).zero_type == without_arrays(parts[0]).zero_type,
          "matrices of different types or multipliers cannot be stacked");
    part.multiplier = 1;
  }
  return RowSource(std::move(plain));
}

PackedMatrix copy_rows(std::span<const PackedMatrix> parts, int64_t count, int threads,
                       const std::function<int64_t(int64_t)>& source_of) {
  const RowSource source = unscaled_rows(parts);
  PackedMatrix like = without_arrays(parts.front());
  like.rows = count;
  return build_matrix(like, threads, [&](Layout) -> RowMaker {
    return [&](int64_t row, UnpackedRow& out) { source.unpack(source_of(row), out); };
  });
}

void copy_cols(Layout layout, const UnpackedRow& from, int64_t first, int64_t count,
               UnpackedRow& to) {
  const Scheme& scheme = scheme_of(layout.scheme);
  const auto copy = [&](auto array, int64_t cols_in_item, int64_t item_size = 1) {
    std::copy_n((from.*array).begin() + first / cols_in_item * item_size,
                ceil_div(count, cols_in_item) * item_size, (to.*array).begin());
  };
  to.row_scale = from.row_scale;
  if (scheme.scale == ScaleKind::None) return copy(&UnpackedRow::codes, 1, scheme.bits / 8);
  copy(&UnpackedRow::codes, layout.group, layout.group);
  copy(&UnpackedRow::scales, layout.group);
  copy(&UnpackedRow::offsets, layout.group);
  if (!scheme.has_supers()) return;
  copy(&UnpackedRow::super_scales, kSuperGroup);
  copy(&UnpackedRow::super_offsets, kSuperGroup);
}

/// The same NVFP4 weights under a larger multiplier, if its scales can make up for that.
PackedMatrix with_multiplier(const PackedMatrix& matrix, float multiplier) {
  const float ratio = matrix.multiplier / multiplier;
  int exponent = 0;
  if (matrix.format != Format::NVFP4 || ratio == 1 || std::frexp(ratio, &exponent) != 0.5F ||
      ratio < 0x1p-6F) {
    return matrix;
  }
  const RowSource source({matrix});
  PackedMatrix like = without_arrays(matrix);
  like.multiplier = multiplier;
  return build_matrix(like, 1, [&](Layout) -> RowMaker {
    return [&](int64_t row, UnpackedRow& out) {
      source.unpack(row, out);
      for (uint32_t& scale : out.scales)
        scale = scale_bits(ScaleKind::UE4M3, ratio * ue4m3_scale(scale));
    };
  });
}

bool keeps_rows_together(const PackedMatrix& matrix) {
  return format_info(matrix.format).gguf_id >= 0 && !matrix.transposed;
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
  const size_t row_bytes = packed_bytes(matrix.format, 1, matrix.cols);
  PackedMatrix slice = matrix;
  slice.rows = count;
  slice.data = matrix.data.subspan(first * row_bytes, count * row_bytes);
  return slice;
}

PackedMatrix gather_rows(const PackedMatrix& matrix, std::span<const int64_t> rows, int threads) {
  return copy_rows({&matrix, 1}, std::ssize(rows), threads, [&](int64_t i) { return rows[i]; });
}

PackedMatrix stack_rows(std::span<const PackedMatrix> parts) {
  int64_t rows = 0;
  float multiplier = -INFINITY;
  for (const PackedMatrix& part : parts) {
    rows += part.rows;
    multiplier = std::max(multiplier, part.multiplier);
  }
  std::vector<PackedMatrix> alike;
  for (const PackedMatrix& part : parts) alike.push_back(with_multiplier(part, multiplier));
  return copy_rows(alike, rows, 1, std::identity());
}

int64_t column_step(const PackedMatrix& matrix) {
  return has_zero_points(matrix.format) ? matrix.group : format_info(matrix.format).block_elements;
}

PackedMatrix slice_cols(const PackedMatrix& matrix, int64_t first, int64_t count, int threads) {
  const RowSource source = unscaled_rows({&matrix, 1});
  check_run("columns", first, count, matrix.cols);
  const int64_t step = column_step(matrix);
  for (const int64_t cut : {first, first + count}) {
    check(cut % step == 0 || cut == matrix.cols,
          "a {} matrix can be cut only at multiples of {} columns, not at {}",
          format_info(matrix.format).name, step, cut);
  }
  PackedMatrix like = without_arrays(matrix);
  like.cols = count;
  return build_matrix(like, threads, [&](Layout layout) -> RowMaker {
    return [&, layout, whole = UnpackedRow(layout, matrix.cols)](int64_t row,
                                                                 UnpackedRow& out) mutable {
      source.unpack(row, whole);
      copy_cols(layout, whole, first, count, out);
    };
  });
}

}  // namespace packdot
