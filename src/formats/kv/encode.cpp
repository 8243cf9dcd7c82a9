#include "formats/kv/encode.h"

#include <algorithm>
#include <cstring>

#include "formats/kv/bit_packing.h"
#include "formats/kv/constants.h"
#include "formats/kv/encoders.h"
#include "formats/quantizers.h"

namespace packdot::kv {
namespace {

/// With the width known to the compiler, eight codes are packed by constant shifts and one store.
template <int kBits>
void pack_payload(const PageLayout& layout, std::span<const uint8_t> codes, std::byte* payload) {
  const size_t size = layout.format.group;
  const int64_t row_stride = layout.row_stride();
  const int64_t group_stride = layout.group_stride();
  for (int row = 0; row < layout.rows; ++row) {
    for (int group = 0; group < layout.groups; ++group, codes = codes.subspan(size)) {
      pack_bits(codes.first(size), kBits, payload + row * row_stride + group * group_stride);
    }
  }
}

void encode_escape(std::span<const float> values, PageWriter& page) {
  const EscapeType type = page.layout().format.escape;
  if (type == EscapeType::F16) return page.put_halves(Array::Escape, values);
  if (type == EscapeType::Int8) {
    std::vector<float> matrix = stored_matrix(page.layout(), values);
    return encode_int8(matrix, page);
  }
  std::memcpy(page[Array::Escape], values.data(), values.size_bytes());
}

}  // namespace

std::vector<float> stored_matrix(const PageLayout& layout, std::span<const float> values) {
  const size_t rows = layout.rows;
  const size_t cols = layout.cols;
  const size_t width = layout.padded_cols();
  std::vector<float> matrix(rows * width);
  for (size_t row = 0; row < rows; ++row) {
    float* stored = &matrix[row * width];
    if (layout.format.per_channel) {
      for (size_t col = 0; col < cols; ++col) stored[col] = values[col * rows + row];
    } else {
      std::copy_n(&values[row * cols], cols, stored);
    }
    for (size_t col = 0; col < cols; ++col)
      stored[col] = std::min(kLargestInput, std::max(-kLargestInput, stored[col]));
  }
  return matrix;
}

bool store_halves(std::span<const float> values, std::byte* halves) {
  const bool fits = largest_magnitude(values) < kF16Overflow;
  // Only the loop without a limit is vectorised, and the compiler makes a copy for each case.
  for (size_t i = 0; i < values.size(); ++i) {
    store_unaligned(halves + 2 * i, f32_to_f16(fits ? values[i] : nan_beyond_f16(values[i])));
  }
  return fits;
}

PageWriter::PageWriter(const PageLayout& layout, std::byte* page) : layout_(layout), page_(page) {
  std::memset(page, 0, layout.bytes);
}

void PageWriter::put_halves(Array array, std::span<const float> values) {
  overflowed_ |= !store_halves(values, (*this)[array]);
}

void PageWriter::put_codes(std::span<const uint8_t> codes) {
  std::byte* payload = (*this)[Array::Payload];
  switch (layout_.format.bits) {
    case 2: return pack_payload<2>(layout_, codes, payload);
    case 3: return pack_payload<3>(layout_, codes, payload);
    case 4: return pack_payload<4>(layout_, codes, payload);
    default: return pack_payload<8>(layout_, codes, payload);
  }
}

bool encode_page(const PageLayout& layout, std::span<const float> values, std::byte* page,
                 const Fitting& fitting) {
  values = values.first(static_cast<size_t>(layout.rows) * layout.cols);
  if (!std::isfinite(largest_magnitude(values))) {
    std::memset(page, 0xFF, layout.bytes);
    return false;
  }
  PageWriter writer(layout, page);
  if (layout.format.mode == PageMode::Escape) {
    encode_escape(values, writer);
    return !writer.overflowed();
  }
  std::vector<float> matrix = stored_matrix(layout, values);
  switch (layout.format.mode) {
    case PageMode::Affine: encode_affine(matrix, writer); break;
    case PageMode::Turbo3: encode_turbo3(matrix, fitting, writer); break;
    case PageMode::Lut: encode_lut(matrix, fitting, writer); break;
    default: encode_low_rank(matrix, fitting, writer);
  }
  return !writer.overflowed();
}

}  // namespace packdot::kv
