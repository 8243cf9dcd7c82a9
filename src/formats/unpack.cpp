#include "formats/unpack.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/math.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "formats/codec.h"
#include "formats/fp4.h"
#include "formats/grids.h"
#include "formats/scales.h"

namespace packdot {
namespace {

int64_t padded_length(Layout layout, int64_t cols) {
  return round_up(cols, std::max(layout.group, kSuperGroup));
}

size_t code_bytes(Layout layout, int64_t count) {
  const Scheme& scheme = scheme_of(layout.scheme);
  return count * (scheme.dense() ? scheme.bits / 8 : 1);
}

template <DType kType>
void decode_dense(const UnpackedRow& row, std::span<float> out) {
  const auto* codes = reinterpret_cast<const std::byte*>(row.codes.data());
  for (size_t i = 0; i < out.size(); ++i)
    out[i] = load_float(codes, kType, static_cast<int64_t>(i));
}

/// The whole codes of a grid's weights.
std::vector<uint8_t> look_up(SchemeId id, const UnpackedRow& row) {
  const Scheme& scheme = scheme_of(id);
  std::vector<uint8_t> codes(row.codes.size());
  for (size_t i = 0, at = 0; at < codes.size(); ++i) {
    for (int j = 0; j < scheme.grid.width; ++j, ++at) {
      const uint32_t sign = scheme.grid.signs ? row.codes[at] : 0;
      codes[at] = grid_code(id, row.indices[i], j) | sign << (scheme.bits - 1);
    }
  }
  return codes;
}

template <CodeKind kCode>
void decode_groups(Layout layout, const UnpackedRow& row, std::span<float> out) {
  Scheme scheme = scheme_of(layout.scheme);
  scheme.code = kCode;  // a constant, so that the loops below have no branch
  const auto found = scheme.has_grid() ? look_up(layout.scheme, row) : std::vector<uint8_t>();
  const std::span<const uint8_t> all = scheme.has_grid() ? found : row.codes;
  for (size_t g = 0, at = 0; at < out.size(); ++g, at += layout.group) {
    const auto codes = all.subspan(at, std::min<size_t>(layout.group, out.size() - at));
    const auto decode = [&](auto weight_of) {
      std::ranges::transform(codes, &out[at], [=](uint8_t code) {
        if constexpr (kCode == CodeKind::E4M3) return weight_of(e4m3_value(std::byte{code}));
        return weight_of(static_cast<float>(level_of(scheme, code)));
      });
    };
    const size_t super = at / kSuperGroup;
    const float scale = scale_value(scheme.scale, row.scales[g],
                                    f16_to_f32(row.super_scales[super]) * scheme.grid.unit);
    // Each form rounds as the formats' definitions do, and keeps their signs of zero.
    if (scheme.offset == OffsetKind::None || is_zero_point(scheme.offset)) {
      const float zero = zero_point(scheme.offset, row.offsets[g]);
      decode([=](float level) { return (level - zero) * scale; });
    } else {
      const float offset =
          offset_value(scheme.offset, row.offsets[g], f16_to_f32(row.super_offsets[super]), scale);
      decode([=](float level) { return scale * level + offset; });
    }
  }
}

/// Whether any of `count` floats, stored as T, has an exponent of all ones. This form vectorises.
template <class T>
bool any_special(const void* floats, int64_t count, T exponent) {
  T found = 0;
  for (int64_t i = 0; i < count; ++i) {
    const T bits = load_unaligned<T>(static_cast<const std::byte*>(floats) + i * sizeof(T));
    found |= (bits & exponent) == exponent;
  }
  return found != 0;
}

bool is_finite(Layout layout, const UnpackedRow& row, int64_t cols) {
  constexpr uint32_t kF16 = 0x7C00, kBf16 = 0x7F80, kF32 = 0x7F800000, kE8m0 = 0xFF;
  constexpr uint8_t kE4m3 = 0x7F;
  const Scheme& scheme = scheme_of(layout.scheme);
  if (!std::isfinite(row.row_scale)) return false;
  if (scheme.code == CodeKind::F32) return !any_special(row.codes.data(), cols, kF32);
  if (scheme.code == CodeKind::E4M3 && any_special(row.codes.data(), cols, kE4m3)) return false;
  if (scheme.dense()) {
    return !any_special<uint16_t>(row.codes.data(), cols,
                                  scheme.code == CodeKind::F16 ? kF16 : kBf16);
  }
  const auto any = []<class T>(const std::vector<T>& floats, uint32_t exponent) {
    return any_special<T>(floats.data(), std::ssize(floats), exponent);
  };
  if (scheme.has_supers()) return !any(row.super_scales, kF16) && !any(row.super_offsets, kF16);
  return !(scheme.scale == ScaleKind::F16 && any(row.scales, kF16)) &&
         !(scheme.scale == ScaleKind::F32 && any(row.scales, kF32)) &&
         !(scheme.scale == ScaleKind::E8M0 && any(row.scales, kE8m0)) &&
         !(scheme.offset == OffsetKind::F16 && any(row.offsets, kF16)) &&
         !(scheme.offset == OffsetKind::ZeroF32 && any(row.offsets, kF32));
}

}  // namespace

UnpackedRow::UnpackedRow(Layout layout, int64_t cols) {
  const int64_t length = padded_length(layout, cols);
  codes.resize(code_bytes(layout, length));
  if (const int width = scheme_of(layout.scheme).grid.width) indices.resize(length / width);
  scales.resize(length / layout.group);
  offsets.resize(length / layout.group);
  super_scales.resize(length / kSuperGroup);
  super_offsets.resize(length / kSuperGroup);
}

RowSource::RowSource(std::vector<PackedMatrix> parts, Values values, int experts)
    : parts_(std::move(parts)), values_(values), experts_(experts) {
  check(!parts_.empty(), "there are no matrices to stack");
  layout_ = layout_of(parts_.front());
  for (const PackedMatrix& part : parts_) {
    check(layout_of(part) == layout_, "cannot stack {} and {} matrices whose layouts differ",
          format_info(parts_.front().format).name, format_info(part.format).name);
    check(part.cols == cols(), "cannot stack matrices of {} and {} columns", cols(), part.cols);
    rows_ += part.rows;
  }
  check(experts > 0 && rows_ % experts == 0, "{} rows cannot be divided among {} experts", rows_,
        experts);
}

bool RowSource::has_row_scales() const {
  return std::ranges::any_of(parts_, packdot::has_row_scales);
}

void RowSource::unpack(int64_t row, UnpackedRow& out) const {
  check(row >= 0 && row < rows_, "row {} is outside a matrix of {} rows", row, rows_);
  const int64_t length = padded_length(layout_, cols());
  check(out.codes.size() >= code_bytes(layout_, length) &&
            std::ssize(out.scales) >= length / layout_.group,
        "the unpacked row was made for another layout or width");
  const PackedMatrix* part = parts_.data();
  for (; row >= part->rows; ++part) row -= part->rows;
  out.row_scale = 1.0F;
  codec_of(part->format).storage.unpack(*part, row, out);
  if (stores_row_scales(*part)) out.row_scale = load_float(part->scales.data(), DType::F32, row);
  out.row_scale *= part->multiplier;
  if (values_ == Values::Any || is_finite(layout_, out, cols())) return;
  fail("row {}{} has a {} that is not finite", row,
       parts_.size() > 1 ? fmt::format(" of part {}", part - parts_.data() + 1) : "",
       !scheme_of(layout_.scheme).has_integer_levels() ? "weight" : "scale");
}

void check_finite(const PackedMatrix& matrix, int threads) {
  const RowSource source({matrix}, RowSource::Values::Finite);
  parallel_for(matrix.rows, rows_in_run(matrix.cols), threads, [&](int64_t row, int64_t end) {
    UnpackedRow unpacked(source.layout(), matrix.cols);
    for (; row < end; ++row) source.unpack(row, unpacked);
  });
}

bool has_row_scales(const PackedMatrix& matrix) {
  return matrix.multiplier != 1.0F || stores_row_scales(matrix) || narrows_scales(matrix);
}

Layout layout_of(const PackedMatrix& matrix) {
  validate(matrix);
  return codec_of(matrix.format).storage.layout(matrix);
}

void decode_row(Layout layout, const UnpackedRow& row, std::span<float> out) {
  check(code_bytes(layout, std::ssize(out)) <= row.codes.size(),
        "cannot decode {} weights from a shorter row", out.size());
  switch (scheme_of(layout.scheme).code) {
    case CodeKind::Linear: decode_groups<CodeKind::Linear>(layout, row, out); break;
    case CodeKind::Sign: decode_groups<CodeKind::Sign>(layout, row, out); break;
    case CodeKind::TableNl: decode_groups<CodeKind::TableNl>(layout, row, out); break;
    case CodeKind::TableFp4: decode_groups<CodeKind::TableFp4>(layout, row, out); break;
    case CodeKind::Grid: decode_groups<CodeKind::Grid>(layout, row, out); break;
    case CodeKind::E4M3: decode_groups<CodeKind::E4M3>(layout, row, out); break;
    case CodeKind::F32: decode_dense<DType::F32>(row, out); break;
    case CodeKind::F16: decode_dense<DType::F16>(row, out); break;
    case CodeKind::BF16: decode_dense<DType::BF16>(row, out); break;
  }
  if (const float scale = row.row_scale; scale != 1.0F) {
    for (float& weight : out) weight *= scale;
  }
}

std::vector<float> dequantize(const PackedMatrix& matrix) {
  validate(matrix);
  check_allocation(matrix.rows * matrix.cols * sizeof(float));
  std::vector<float> values(matrix.rows * matrix.cols);
  dequantize(matrix, values);
  return values;
}

void dequantize(const PackedMatrix& matrix, std::span<float> out) {
  const RowSource source({matrix});
  check(std::ssize(out) == matrix.rows * matrix.cols,
        "a matrix of {} by {} does not fit an output of {}", matrix.rows, matrix.cols, out.size());
  parallel_for(matrix.rows, rows_in_run(matrix.cols), 0, [&](int64_t row, int64_t end) {
    UnpackedRow unpacked(source.layout(), matrix.cols);
    for (; row < end; ++row) {
      source.unpack(row, unpacked);
      decode_row(source.layout(), unpacked, out.subspan(row * matrix.cols, matrix.cols));
    }
  });
}

void dequantize_row(const PackedMatrix& matrix, int64_t row, std::span<float> out) {
  const RowSource source({matrix});
  check(std::ssize(out) == matrix.cols, "a row of {} weights does not fit an output of {}",
        matrix.cols, out.size());
  UnpackedRow unpacked(source.layout(), matrix.cols);
  source.unpack(row, unpacked);
  decode_row(source.layout(), unpacked, out);
}

}  // namespace packdot
