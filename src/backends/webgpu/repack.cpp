#include "backends/webgpu/repack.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/check.h"
#include "core/floats.h"
#include "core/parallel.h"
#include "formats/codec.h"
#include "formats/grids.h"

namespace packdot::webgpu {
namespace {

/// Quads are built on the host this much at a time, which bounds the memory that loading takes.
constexpr int64_t kRepackBytes = int64_t{16} << 20;

// As shaders/weights.wgsl names the values of CodeKind, ScaleKind and OffsetKind.
constexpr std::array<std::string_view, 9> kCodeNames = {"linear", "sign", "table", "table", "grid",
                                                        "e4m3",   "f32",  "f16",   "bf16"};
constexpr std::array<std::string_view, 8> kScaleNames = {"none",  "f16",  "f32",  "e8m0",
                                                         "ue4m3", "sub4", "sub8", "odd4"};
constexpr std::array<std::string_view, 6> kOffsetNames = {"none", "f16",     "sub4",
                                                          "sub8", "zero_u8", "zero_f32"};

/// Moves one row of a quad in or out. Both directions are one walk, so they cannot disagree.
template <bool kPacking>
class RowMover {
 public:
  RowMover(const QuadLayout& shape, uint32_t* quad, int64_t position)
      : shape_(shape), quad_(quad), position_(position) {}

  void move(UnpackedRow& row) const {
    const Fields& fields = shape_.fields;
    if (!kPacking) std::ranges::fill(row.codes, 0);
    shape_.scheme().has_grid() ? points(row) : codes_and_groups(row);
    for (int64_t s = 0; s < shape_.supers && fields.super_bytes > 0; ++s) {
      const int64_t at = shape_.supers_at + s * fields.super_bytes;
      field(row.super_scales[s], at, 2);
      field(row.super_offsets[s], at + 2, fields.super_bytes - 2);
    }
    field(row.row_scale, shape_.words - kQuadRows, 4);
  }

 private:
  void codes_and_groups(UnpackedRow& row) const {
    const Fields& fields = shape_.fields;
    for (int64_t chunk = 0; chunk < shape_.chunks; ++chunk) codes(row.codes.data(), chunk);
    const bool shared_byte = shape_.scheme().offset == OffsetKind::Sub4;
    for (int64_t g = 0; g < shape_.groups; ++g) {
      const int64_t at = shape_.groups_at + g * (fields.scale_bytes + fields.offset_bytes);
      uint32_t scale = shared_byte ? row.scales[g] | row.offsets[g] << 4 : row.scales[g];
      field(scale, at, fields.scale_bytes);
      field(row.offsets[g], at + fields.scale_bytes, fields.offset_bytes);
      row.scales[g] = shared_byte ? scale & 15 : scale;
      if (shared_byte) row.offsets[g] = scale >> 4;
    }
  }

  void points(UnpackedRow& row) const {
    const Grid& grid = shape_.scheme().grid;
    narrow_fields(row.indices, 0, 8);
    narrow_fields(row.indices, shape_.highs_at(), grid.index_bits - 8, 8);
    for (int64_t chunk = 0; grid.signs && chunk < shape_.chunks; ++chunk)
      part(&row.codes[chunk * kChunk], shape_.signs_at() / kQuadRows + chunk, 0, 1);
    narrow_fields(row.scales, shape_.groups_at, 4);
  }

  /// The `width` bits of each value from `first_bit` on.
  void narrow_fields(auto& values, int64_t at, int width, int first_bit = 0) const {
    const uint32_t mask = (1U << width) - 1;
    for (int64_t i = 0, bit = 0; width > 0 && i < std::ssize(values); ++i, bit += width) {
      uint32_t& stored = quad_[at + bit / 32 * kQuadRows + position_];
      if (kPacking) stored |= (values[i] >> first_bit & mask) << bit % 32;
      if (!kPacking)
        values[i] = (first_bit == 0 ? 0 : values[i]) | (stored >> bit % 32 & mask) << first_bit;
    }
  }

  template <class T>
  void field(T& value, int64_t word, int bytes) const {
    std::byte* const stored = reinterpret_cast<std::byte*>(quad_ + word) + position_ * bytes;
    if (kPacking) {
      std::memcpy(stored, &value, bytes);
    } else {
      value = 0;
      std::memcpy(&value, stored, bytes);
    }
  }

  uint32_t& word(int plane, int64_t chunk) const {
    return quad_[(plane * shape_.chunks + chunk) * kQuadRows + position_];
  }

  void codes(uint8_t* row, int64_t chunk) const {
    const int bits = shape_.scheme().bits;
    if (bits >= 8) {
      // Int8 is stored signed, as the products take it.
      const uint32_t flip = shape_.scheme().has_integer_levels() ? 0x80808080 : 0;
      for (int plane = 0; plane < bits; ++plane) {
        uint8_t* const bytes = row + 4 * (chunk * bits + plane);
        if (kPacking) word(plane, chunk) = load_unaligned<uint32_t>(bytes) ^ flip;
        if (!kPacking) store_unaligned(bytes, word(plane, chunk) ^ flip);
      }
      return;
    }
    part(row + chunk * kChunk, chunk, 0, shape_.fields.low_bits);
    part(row + chunk * kChunk, chunk, shape_.fields.low_bits, shape_.fields.high_bits);
  }

  void part(uint8_t* codes, int64_t chunk, int first_bit, int width) const {
    const uint32_t mask = 0x01010101U * ((1U << width) - 1);
    for (int j = 0; j < kChunk / 4 && width > 0; ++j, codes += 4) {
      uint32_t& stored = word(first_bit + j * width / 8, chunk);
      const auto four = load_unaligned<uint32_t>(codes);
      if (kPacking) stored |= (four >> first_bit & mask) << j * width % 8;
      if (!kPacking) store_unaligned(codes, four | (stored >> j * width % 8 & mask) << first_bit);
    }
  }

  const QuadLayout& shape_;
  uint32_t* quad_;
  int64_t position_;
};

/// What a shader's raised_levels adds to each level.
int raise_of(const Scheme& scheme) {
  if (scheme.has_grid()) return 64;
  return scheme.code == CodeKind::Sign ? 1 : scheme.zero % 128;
}

std::vector<std::byte> raised_points(SchemeId id) {
  const Scheme& scheme = scheme_of(id);
  const int width = scheme.grid.width;
  std::vector<std::byte> levels(width << scheme.grid.index_bits);
  for (int i = 0; i < std::ssize(levels); ++i)
    levels[i] =
        std::byte(raise_of(scheme) + scheme.grid.levels[grid_code(id, i / width, i % width)]);
  return levels;
}

void pack_quad(const RowSource& source, const QuadLayout& shape, int64_t index, UnpackedRow& row,
               uint32_t* quad) {
  std::fill_n(quad, shape.words, 0);
  for (int position = 0; position < kQuadRows; ++position) {
    const int64_t in_half = index % shape.quads() * 2 + position % 2;
    const int64_t n = in_half + position / 2 * shape.half_rows();
    if (in_half >= shape.half_rows() || n >= shape.rows) continue;
    source.unpack(index / shape.quads() * shape.rows + n, row);
    RowMover<true>(shape, quad, position).move(row);
  }
}

}  // namespace

void QuadWeights::bind(Kernel& kernel, const Piece& piece, const Tensor& runs) const {
  const Scheme& scheme = shape.scheme();
  const Fields& fields = shape.fields;
  kernel.reads("weights", {piece.memory.get(), DType::I32, piece.quads, shape.words})
      .reads("runs", runs)
      .define("CODE", kCodeNames[static_cast<int>(scheme.code)])
      .define("SCALE", kScaleNames[static_cast<int>(scheme.scale)])
      .define("OFFSET", kOffsetNames[static_cast<int>(scheme.offset)])
      .define("DENSE", scheme.dense())
      .define("LOW_BITS", fields.low_bits)
      .define("HIGH_BITS", fields.high_bits)
      .define("ZERO", raise_of(scheme))
      .define("LOWERED", scheme.bits == 8 && scheme.offset != OffsetKind::None ? 128 : 0)
      .define("GROUP", shape.layout.group)
      .define("SCALE_WORDS", fields.scale_bytes)
      .define("OFFSET_WORDS", fields.offset_bytes)
      .define("SUPER_WORDS", fields.super_bytes)
      .pass("chunks", shape.chunks)
      .pass("groups_at", shape.groups_at)
      .pass("supers_at", shape.supers_at)
      .pass("first_quad", piece.first_quad)
      .pass("matrix_rows", shape.rows)
      .pass("half_rows", shape.half_rows());
  if (scheme.has_grid()) {
    const Grid& own = scheme.grid;
    kernel.reads("grid", {grid.get(), DType::I32, 1, own.width / 4 << own.index_bits})
        .define("POINT_WORDS", own.width / 4)
        .define("INDEX_HIGH_BITS", own.index_bits - 8)
        .define("SIGNS", own.signs)
        .pass("unit", own.unit)
        .pass("highs_at", shape.highs_at())
        .pass("signs_at", shape.signs_at());
    return;
  }
  if (!scheme.has_table()) return;
  const auto table = std::bit_cast<std::array<uint32_t, 4>>(scheme.table());
  for (int i = 0; i < 4; ++i) kernel.define(fmt::format("TABLE_{}", i), table[i]);
}

std::unique_ptr<const Weights> load(Gpu& gpu, const RowSource& source, int threads) {
  auto weights = std::make_unique<QuadWeights>(
      QuadLayout(source.layout(), source.rows() / source.experts(), source.cols()),
      source.experts());
  const QuadLayout& shape = weights->shape;
  if (const SchemeId id = shape.layout.scheme; shape.scheme().has_grid())
    weights->grid = gpu.constants(shape.scheme().name, [id] { return raised_points(id); });
  const int64_t quad_bytes = 4 * shape.words;
  const int64_t most = gpu.limits().binding_bytes / quad_bytes;
  check(most > 0 && source.rows() <= INT32_MAX / 2 && shape.cols <= INT32_MAX / 2,
        "load: a matrix of {} by {} is too large for this WebGPU device", shape.rows, shape.cols);
  const int64_t each = ceil_div(weights->quads(), ceil_div(weights->quads(), most));
  const int64_t batch = std::clamp<int64_t>(kRepackBytes / quad_bytes, 1, each);
  std::vector<uint32_t> staged(batch * shape.words);

  for (int64_t first = 0; first < weights->quads(); first += each) {
    const int64_t quads = std::min(each, weights->quads() - first);
    const Piece& piece =
        weights->pieces.emplace_back(Piece{gpu.allocate(quads * quad_bytes), first, quads});
    for (int64_t done = 0; done < quads; done += batch) {
      const int64_t count = std::min(batch, quads - done);
      const int64_t grain = rows_in_run(kQuadRows * shape.cols);
      parallel_for(count, grain, threads, [&](int64_t i, int64_t end) {
        UnpackedRow row(shape.layout, shape.cols);
        for (; i < end; ++i) {
          pack_quad(source, shape, first + done + i, row, &staged[i * shape.words]);
        }
      });
      gpu.write(piece.memory->buffer.get(), done * quad_bytes,
                std::as_bytes(std::span(staged).first(count * shape.words)));
    }
  }
  return weights;
}

RowReader read(Gpu& gpu, const Weights& weights) {
  const auto& stored = static_cast<const QuadWeights&>(weights);
  const QuadLayout& shape = stored.shape;
  auto words = std::make_shared<std::vector<uint32_t>>(shape.quads() * shape.words);
  for (const Piece& piece : stored.pieces) {
    const auto part = std::span(*words).subspan(piece.first_quad * shape.words);
    gpu.read(piece.memory->buffer.get(), 0,
             std::as_writable_bytes(part.first(piece.quads * shape.words)));
  }
  return [shape, words](int64_t row, UnpackedRow& out) {
    const int64_t in_half = row % shape.half_rows();
    uint32_t* const quad = &(*words)[in_half / 2 * shape.words];
    RowMover<false>(shape, quad, row / shape.half_rows() * 2 + in_half % 2).move(out);
  };
}

}  // namespace packdot::webgpu
