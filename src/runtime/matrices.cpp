#include "runtime/matrices.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/floats.h"
#include "formats/codec.h"

namespace packdot {
namespace {

constexpr int kAdoptedAlignment = 16;

/// Gives F32 weights back the power of two that a back end moved to their row's scale.
void restore_f32(UnpackedRow& row, const PackedMatrix& like) {
  if (row.row_scale == like.multiplier || like.multiplier == 0) return;
  const float moved = row.row_scale / like.multiplier;
  auto* values = reinterpret_cast<std::byte*>(row.codes.data());
  for (int64_t k = 0; k < like.cols; ++k) {
    store_float(values, DType::F32, k, load_float(values, DType::F32, k) * moved);
  }
}

}  // namespace

Matrix load_matrix(const std::shared_ptr<Backend>& backend, std::span<const PackedMatrix> parts,
                   const LoadOptions& options) {
  check(!parts.empty(), "load: there are no parts");
  auto data = std::make_shared<MatrixData>(MatrixData{backend, 0, parts.front().cols});
  for (const PackedMatrix& part : parts) {
    check(part.rows > 0 && part.cols > 0, "load: [{}, {}] is empty", part.rows, part.cols);
    check(part.cols == data->cols, "load: parts of {} and {} columns cannot be stacked", data->cols,
          part.cols);
    data->parts.push_back(without_arrays(part));
  }
  for (auto first = parts.begin(); first != parts.end();) {
    const Layout layout = layout_of(*first);
    const auto end = std::find_if(
        first, parts.end(), [&](const PackedMatrix& part) { return layout_of(part) != layout; });
    const RowSource source({first, end},
                           options.finite ? RowSource::Values::Finite : RowSource::Values::Any);
    data->segments.push_back(
        {data->rows, source.rows(), layout, backend->load(source), source.has_row_scales()});
    data->rows += source.rows();
    first = end;
  }
  return Matrix(std::move(data));
}

std::vector<PackedMatrix> unload_matrix(Backend& backend, const Matrix& matrix, int threads) {
  check(static_cast<bool>(matrix), "unload: the matrix is missing");
  check(matrix.data().backend.get() == &backend, "unload: the matrix was loaded on another device");
  std::vector<PackedMatrix> parts;
  for (const MatrixSegment& segment : matrix.data().segments) {
    const RowReader read = backend.read(*segment.weights);
    for (int64_t first = 0; first < segment.rows; first += parts.back().rows) {
      PackedMatrix like = matrix.data().parts[parts.size()];
      if (like.format == Format::W8A8) like.multiplier = 1;  // the rows' scales have taken it in
      parts.push_back(build_matrix(like, threads, [&](Layout) -> RowMaker {
        return [&](int64_t row, UnpackedRow& out) {
          read(first + row, out);
          if (like.format == Format::F32) restore_f32(out, like);
        };
      }));
    }
  }
  return parts;
}

Matrix adopt_matrix(const std::shared_ptr<Backend>& backend, const PackedMatrix& like,
                    const Tensor& memory) {
  check(like.nbytes() == 0, "adopt: the matrix must be given without its arrays");
  packed_sizes(like);
  check(memory && memory.type == DType::U8 && memory.rows == 1,
        "adopt: the memory must be one row of u8");
  check(reinterpret_cast<uintptr_t>(memory.row(0)) % kAdoptedAlignment == 0,
        "adopt: the memory is not aligned to {} bytes", kAdoptedAlignment);
  const WeightsShape shape = {codec_of(like.format).storage.layout(like), like.rows, like.cols,
                              has_row_scales(like)};
  std::unique_ptr<const Weights> weights = backend->adopt(shape, memory);
  if (!weights) fail("adopt: {} cannot use the caller's memory", backend->info().name);
  check(std::cmp_equal(weights->nbytes(), memory.cols),
        "adopt: a {} matrix of {} by {} takes {} bytes on this device, not {}",
        format_info(like.format).name, like.rows, like.cols, weights->nbytes(), memory.cols);
  auto data = std::make_shared<MatrixData>(MatrixData{backend, like.rows, like.cols, {}, {like}});
  data->segments.push_back({0, like.rows, shape.layout, std::move(weights), shape.has_row_scales});
  return Matrix(std::move(data));
}

}  // namespace packdot
