#include "runtime/matrices.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/floats.h"
#include "core/math.h"
#include "core/memory.h"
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

using Segments = std::vector<std::vector<PackedMatrix>>;

Segments runs_of_layouts(std::span<const PackedMatrix> parts) {
  Segments runs;
  for (const PackedMatrix& part : parts) {
    if (runs.empty() || layout_of(runs.back().back()) != layout_of(part)) runs.emplace_back();
    runs.back().push_back(part);
  }
  return runs;
}

Segments segments_of_experts(std::span<const PackedMatrix> parts, int experts) {
  check(experts > 0, "load: experts must be at least 0, not {}", experts);
  if (Segments runs = runs_of_layouts(parts); runs.size() == 1) return runs;
  Segments halves(2);
  for (size_t i = 0; i < parts.size(); ++i) {
    check(
        std::ssize(parts) == int64_t{2} * experts && parts[i].rows == parts[0].rows &&
            layout_of(parts[i]) == layout_of(parts[i % 2]),
        "load: experts of several layouts must each be a gate and an up, like those of the first");
    halves[i % 2].push_back(parts[i]);
  }
  return halves;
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
  data->experts = options.experts;
  for (std::vector<PackedMatrix>& run : options.experts == 0
                                            ? runs_of_layouts(parts)
                                            : segments_of_experts(parts, options.experts)) {
    const RowSource source(std::move(run),
                           options.finite ? RowSource::Values::Finite : RowSource::Values::Any,
                           std::max(options.experts, 1));
    data->segments.push_back({data->rows, source.rows(), source.layout(), backend->load(source),
                              source.has_row_scales()});
    data->rows += source.rows();
  }
  return Matrix(std::move(data));
}

std::vector<PackedMatrix> unload_matrix(Backend& backend, const Matrix& matrix, int threads) {
  check(static_cast<bool>(matrix), "unload: the matrix is missing");
  check(matrix.data().backend.get() == &backend, "unload: the matrix was loaded on another device");
  check(matrix.experts() == 0, "unload: a matrix of experts cannot be read back");
  std::vector<PackedMatrix> parts;
  for (const MatrixSegment& segment : matrix.data().segments) {
    const RowReader read = backend.read(*segment.weights);
    for (int64_t first = 0; first < segment.rows; first += parts.back().rows) {
      PackedMatrix like = matrix.data().parts[parts.size()];
      if (stores_row_scales(like)) like.multiplier = 1;  // the rows' scales have taken it in
      parts.push_back(build_matrix(like, threads, [&](Layout) -> RowMaker {
        return [&](int64_t row, UnpackedRow& out) {
          read(first + row, out);
          if (like.format == Format::F32) restore_f32(out, like);
          if (narrows_scales(like) && like.multiplier != 0) out.row_scale /= like.multiplier;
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

Matrix stream_matrix(const std::shared_ptr<Backend>& backend, const Matrix& on_cpu,
                     const Tensor& room) {
  check(static_cast<bool>(on_cpu), "stream: the matrix is missing");
  check(room && room.type == DType::U8 && room.rows == 1, "stream: the room must be one row of u8");
  if (backend->uses_handles()) return {};
  check(reinterpret_cast<uintptr_t>(room.row(0)) % kAlignment == 0,
        "stream: the room is not aligned to {} bytes", kAlignment);
  struct Streamed {
    Matrix source;  ///< outlives the segments
    MatrixData data;
  };
  const MatrixData& from = on_cpu.data();
  const auto streamed = std::make_shared<Streamed>(
      Streamed{on_cpu, {backend, from.rows, from.cols, {}, from.parts, from.experts}});
  int64_t taken = 0;
  for (const auto& [first_row, rows, layout, weights, scaled] : from.segments) {
    const WeightsShape shape = {layout, rows, from.cols, scaled, std::max(from.experts, 1)};
    taken = round_up(taken, kAlignment);
    auto own = backend->stream({*from.backend, *weights, shape}, room.row(0) + taken);
    if (!own) return {};
    taken += static_cast<int64_t>(own->nbytes());
    if (taken > room.cols) return {};
    streamed->data.segments.push_back({first_row, rows, layout, std::move(own), scaled});
  }
  return Matrix(std::shared_ptr<const MatrixData>(streamed, &streamed->data));
}

}  // namespace packdot
