#include "backends/cuda/repack.h"

#include <bit>
#include <cstring>
#include <vector>

#include "backends/cuda/fold.h"
#include "backends/cuda/tile_rows.h"
#include "core/check.h"
#include "core/floats.h"
#include "core/math.h"
#include "core/memory.h"
#include "core/parallel.h"

namespace packdot::cuda {
namespace {

/// With these, rows and offsets inside a tile fit the kernels' 32-bit arithmetic.
constexpr int64_t kMostRows = int64_t{1} << 30;
constexpr int64_t kMostCols = int64_t{1} << 24;
/// Tiles are built on the host this much at a time, which bounds the memory that loading takes.
constexpr int64_t kStagingBytes = int64_t{32} << 20;

void pack_tile(const RowSource& source, const TiledMatrix& matrix, int64_t index, UnpackedRow& row,
               std::byte* tile, std::span<float> row_scales, std::span<RowFold> folds) {
  std::memset(tile, 0, matrix.tile_bytes);
  const int64_t first_row = index / matrix.tile_count() * matrix.rows;
  for (int position = 0; position < kTileRows; ++position) {
    const int in_half = static_cast<int>(index % matrix.tile_count()) * 8 + position / 2;
    const int n = in_half + position % 2 * matrix.half_rows();
    if (in_half >= matrix.half_rows() || n >= matrix.rows) continue;
    source.unpack(first_row + n, row);
    if (!folds.empty())
      folds[index * kTileRows + position] = fold_of(source.layout(), row, matrix.cols);
    pack_row(source.layout().scheme, matrix, row, position, tile);
    if (!row_scales.empty()) row_scales[first_row + n] = row.row_scale;
  }
}

}  // namespace

TiledMatrix measure_tiles(const Layout& layout, int64_t rows, int64_t cols) {
  check(rows <= kMostRows && cols <= kMostCols,
        "cuda: a matrix of {} x {} exceeds the limit of {} x {}", rows, cols, kMostRows, kMostCols);
  const Geometry geometry = geometry_of(scheme_of(layout.scheme));
  const auto run = [&](int unit, int bytes) {
    return static_cast<int>(ceil_div(cols, unit)) * bytes;
  };
  TiledMatrix matrix{.rows = static_cast<int>(rows),
                     .cols = static_cast<int>(cols),
                     .group_shift = std::countr_zero(static_cast<unsigned>(layout.group)),
                     .weight_divisor = weight_divisor(scheme_of(layout.scheme))};
  matrix.groups_at = run(kSlab, geometry.slab_bytes());
  matrix.supers_at = matrix.groups_at + run(layout.group, geometry.group_bytes());
  matrix.tile_bytes = matrix.supers_at + run(kSuperGroup, geometry.super_group_bytes());
  return matrix;
}

TiledWeights::TiledWeights(const Gpu& gpu, const WeightsShape& shape, std::byte* memory)
    : scheme_(shape.layout.scheme),
      experts_(shape.experts),
      matrix_(measure_tiles(shape.layout, shape.rows / experts_, shape.cols)) {
  const bool scaled = shape.has_row_scales || scheme_ == SchemeId::F32;
  // The factors are read in pairs.
  nbytes_ = scales_at() + ((scaled ? round_up(shape.rows, 2) : 0) + fold_count()) * sizeof(float);
  if (memory == nullptr) {
    owned_ = gpu.allocate_tightly(nbytes_);
    memory = static_cast<std::byte*>(owned_.get());
  }
  matrix_.tiles = memory;
  if (scaled) matrix_.row_scales = reinterpret_cast<const float*>(memory + scales_at());
}

int64_t TiledWeights::fold_count() const {
  const bool folds = can_fold(scheme_) && experts_ == 1 && matrix_.cols % kByteGroup == 0;
  return folds ? int64_t{matrix_.tile_count()} * kTileRows : 0;
}

TiledWeights::TiledWeights(const Gpu& gpu, const RowSource& source, int threads)
    : TiledWeights(gpu, shape_of(source), nullptr) {
  const int64_t tiles = int64_t{experts_} * matrix_.tile_count();
  const int64_t tile_bytes = matrix_.tile_bytes;
  std::vector<float> row_scales(matrix_.row_scales != nullptr ? round_up(source.rows(), 2) : 0);
  std::vector<RowFold> folds(fold_count());
  auto* device = static_cast<std::byte*>(memory());

  const int64_t batch = std::min(tiles, ceil_div(kStagingBytes, tile_bytes));
  const std::shared_ptr<std::byte> staging = allocate_host(batch * tile_bytes);
  for (int64_t done = 0; done < tiles; done += batch) {
    const int64_t count = std::min(batch, tiles - done);
    parallel_for(count, 4, threads, [&](int64_t first, int64_t end) {
      UnpackedRow row(source.layout(), source.cols());
      for (int64_t i = first; i < end; ++i) {
        pack_tile(source, matrix_, done + i, row, staging.get() + i * tile_bytes, row_scales,
                  folds);
      }
    });
    gpu.upload(device + done * tile_bytes,
               {staging.get(), static_cast<size_t>(count * tile_bytes)});
  }
  if (!row_scales.empty()) gpu.upload(device + scales_at(), std::as_bytes(std::span(row_scales)));
  if (!folds.empty()) {
    std::vector<float> factors(folds.size());
    std::ranges::transform(folds, factors.begin(), &RowFold::factor);
    std::byte* to = device + nbytes_ - factors.size() * sizeof(float);
    gpu.upload(to, std::as_bytes(std::span(factors)));
    if (folds_well(folds)) fold_factors_ = reinterpret_cast<const float*>(to);
  }
  // Kernels read weights before they wait for earlier work, and on any stream.
  gpu.synchronize();
}

RowReader TiledWeights::read(const Gpu& gpu) const {
  const std::shared_ptr<std::byte> copy = allocate_host(nbytes_);
  gpu.download(matrix_.tiles, {copy.get(), nbytes_});
  return [this, copy](int64_t row, UnpackedRow& out) {
    const int64_t in_half = row % matrix_.half_rows();
    const auto position = static_cast<int>(in_half % 8 * 2 + row / matrix_.half_rows());
    unpack_row(scheme_, matrix_, copy.get() + in_half / 8 * matrix_.tile_bytes, position, out);
    const bool scaled = matrix_.row_scales != nullptr;
    out.row_scale = scaled ? load_float(copy.get() + scales_at(), DType::F32, row) : 1.0F;
  };
}

DType TiledWeights::preferred_input() const {
  return operand_of(scheme_) == Operand::Bf16 ? DType::BF16 : DType::F32;
}

}  // namespace packdot::cuda
