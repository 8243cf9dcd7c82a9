#include "backends/cuda/repack.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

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

/// Adds one row's fields to a plane of a zeroed slab. `position` is 2g for row g of the tile, and
/// 2g + 1 for row g + 8.
template <int Width, int FirstBit, class Code>
void pack_plane(const Code* codes, int position, uint32_t* slab) {
  constexpr Plane kPlane{Width, FirstBit};
  constexpr auto kMask = static_cast<uint32_t>((uint64_t{1} << Width) - 1);
  // A loop of its own for each half makes every shift a constant.
  const auto pack = [&]<int Half>() {
    for (int t = 0; t < 4; ++t) {
      const int lane = position / 2 * 4 + t;
#pragma GCC unroll 16
      for (int i = 0; i < 16; ++i) {
        const int pair = i / 2 * 2 + Half;
        const uint32_t field = (codes[i / 2 * 8 + 2 * t + i % 2] >> FirstBit) & kMask;
        slab[kPlane.slab_word(lane, kPlane.word(pair, i % 2))] |= field << kPlane.bit(pair, i % 2);
      }
    }
  };
  position % 2 == 0 ? pack.template operator()<0>() : pack.template operator()<1>();
}

template <int Low, int High, class Code = uint8_t>
void pack_slabs(const UnpackedRow& row, int cols, int position, std::byte* tile) {
  auto* slab = reinterpret_cast<uint32_t*>(tile);
  for (int first = 0; first < cols; first += kSlab, slab += ptrdiff_t{Low + High} * kWarp) {
    Code codes[kSlab] = {};
    std::memcpy(codes, &row.codes[first * sizeof(Code)],
                std::min(kSlab, cols - first) * sizeof(Code));
    pack_plane<Low, 0>(codes, position, slab);
    if constexpr (High > 0) pack_plane<High, Low>(codes, position, slab);
  }
}

auto code_packer(int bits) {
  switch (bits) {
    case 1: return pack_slabs<1, 0>;
    case 2: return pack_slabs<2, 0>;
    case 3: return pack_slabs<2, 1>;
    case 4: return pack_slabs<4, 0>;
    case 5: return pack_slabs<4, 1>;
    case 6: return pack_slabs<4, 2>;
    case 8: return pack_slabs<8, 0>;
    case 16: return pack_slabs<16, 0, uint16_t>;
    case 32: return pack_slabs<32, 0, uint32_t>;
    default: fail("cuda: no layout for codes of {} bits", bits);
  }
}

uint32_t scale_field(const Scheme& scheme, const UnpackedRow& row, int group) {
  uint32_t field = row.scales[group];
  if (scheme.scale == ScaleKind::Sub8) field = (field ^ 0x80) & 0xFF;  // biased by 128
  if (scheme.scale == ScaleKind::UE4M3) field = field == 0x7F ? 0 : field & 0x7F;
  if (scheme.offset == OffsetKind::Sub4) field |= row.offsets[group] << 4;
  if (scheme.offset == OffsetKind::Sub8) field |= row.offsets[group] << 8;
  return field;
}

void store_field(std::byte* fields, int position, int bytes, uint32_t value) {
  for (int i = 0; i < bytes; ++i) fields[position * bytes + i] = std::byte(value >> (8 * i));
}

void pack_scales(const Scheme& scheme, const TiledMatrix& matrix, const UnpackedRow& row,
                 int position, std::byte* tile) {
  const Geometry geometry = geometry_of(scheme);
  const int offsets_at = geometry.scale_bytes * kTileRows;
  for (int at = matrix.groups_at, i = 0; at < matrix.supers_at; at += geometry.group_bytes(), ++i) {
    store_field(tile + at, position, geometry.scale_bytes, scale_field(scheme, row, i));
    if (geometry.offset_bytes == 0) continue;
    store_field(tile + at + offsets_at, position, geometry.offset_bytes, row.offsets[i]);
  }
  for (int at = matrix.supers_at, i = 0; at < matrix.tile_bytes;
       at += geometry.super_group_bytes(), ++i) {
    const uint32_t offset = geometry.super_bytes == 4 ? row.super_offsets[i] : 0;
    store_field(tile + at, position, geometry.super_bytes, row.super_scales[i] | offset << 16);
  }
}

/// Moves a power of two from f32 weights to their row's scale, so that they fit f16's range.
void normalize(UnpackedRow& row, int cols) {
  auto* values = reinterpret_cast<std::byte*>(row.codes.data());
  float largest = 0.0F;
  for (int k = 0; k < cols; ++k) {
    largest = std::max(largest, std::abs(load_float(values, DType::F32, k)));
  }
  if (!std::isnormal(largest)) return;
  const float scale = std::ldexp(1.0F, std::max(std::ilogb(largest) - 14, -126));
  for (int k = 0; k < cols; ++k) {
    store_float(values, DType::F32, k, load_float(values, DType::F32, k) / scale);
  }
  row.row_scale *= scale;
}

void pack_tile(const RowSource& source, const TiledMatrix& matrix, int index, UnpackedRow& row,
               std::byte* tile, std::span<float> row_scales) {
  const Scheme& scheme = scheme_of(source.layout().scheme);
  const auto pack_codes = code_packer(scheme.bits);
  std::memset(tile, 0, matrix.tile_bytes);
  for (int position = 0; position < kTileRows; ++position) {
    const int in_half = index * 8 + position / 2;
    const int n = in_half + position % 2 * matrix.half_rows();
    if (in_half >= matrix.half_rows() || n >= matrix.rows) continue;
    source.unpack(n, row);
    if (scheme.code == CodeKind::F32) normalize(row, matrix.cols);
    if (source.layout().scheme == SchemeId::W8A8) {
      for (uint8_t& code : row.codes)
        code ^= 0x80;  // the integer tensor cores take two's complement
    }
    pack_codes(row, matrix.cols, position, tile);
    pack_scales(scheme, matrix, row, position, tile);
    if (!row_scales.empty()) row_scales[n] = row.row_scale;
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

TiledWeights::TiledWeights(const Gpu& gpu, const RowSource& source, int threads)
    : scheme_(source.layout().scheme),
      matrix_(measure_tiles(source.layout(), source.rows(), source.cols())) {
  const int64_t tiles = matrix_.tile_count();
  const int64_t tile_bytes = matrix_.tile_bytes;
  std::vector<float> row_scales;
  if (source.has_row_scales() || scheme_ == SchemeId::F32) row_scales.resize(source.rows());
  nbytes_ = tiles * tile_bytes + row_scales.size() * sizeof(float);
  memory_ = gpu.allocate_tightly(nbytes_);
  auto* device = static_cast<std::byte*>(memory_.get());
  matrix_.tiles = device;

  const int64_t batch = std::min(tiles, ceil_div(kStagingBytes, tile_bytes));
  const std::shared_ptr<std::byte> staging = allocate_host(batch * tile_bytes);
  for (int64_t done = 0; done < tiles; done += batch) {
    const int64_t count = std::min(batch, tiles - done);
    parallel_for(count, 4, threads, [&](int64_t first, int64_t end) {
      UnpackedRow row(source.layout(), source.cols());
      for (int64_t i = first; i < end; ++i) {
        pack_tile(source, matrix_, static_cast<int>(done + i), row, staging.get() + i * tile_bytes,
                  row_scales);
      }
    });
    gpu.upload(device + done * tile_bytes,
               {staging.get(), static_cast<size_t>(count * tile_bytes)});
  }
  if (!row_scales.empty()) {
    gpu.upload(device + tiles * tile_bytes, std::as_bytes(std::span(row_scales)));
    matrix_.row_scales = reinterpret_cast<const float*>(device + tiles * tile_bytes);
  }
  // Kernels read weights before they wait for earlier work, and on any stream.
  gpu.synchronize();
}

DType TiledWeights::preferred_input() const {
  return operand_of(scheme_) == Operand::Bf16 ? DType::BF16 : DType::F32;
}

}  // namespace packdot::cuda
