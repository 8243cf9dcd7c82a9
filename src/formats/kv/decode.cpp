#include "formats/kv/decode.h"

#include <vector>

#include "formats/kv/transforms.h"

namespace packdot::kv {
namespace {

void decode_escape(const PageView& page, int row, std::span<float> values) {
  const EscapeType type = page.layout.format.escape;
  const std::byte* numbers = page[Array::Escape];
  int64_t index = int64_t{row} * page.layout.cols;
  for (float& value : values) {
    value = type == EscapeType::Int8
                ? static_cast<float>(static_cast<int8_t>(numbers[index])) *
                      half_at(page[Array::Scales], row)
                : load_float(numbers, type == EscapeType::F16 ? DType::F16 : DType::F32, index);
    ++index;
  }
}

void decode_codes(const PageView& page, int row, int group, std::span<float> values) {
  const PageLayout& layout = page.layout;
  const PageFormat& format = layout.format;
  const std::byte* words =
      page[Array::Payload] + row * layout.row_stride() + group * layout.group_stride();
  const int64_t cell = int64_t{row} * layout.groups + group;
  const float scale = layout.has(Array::Scales) ? half_at(page[Array::Scales], cell) : 1;
  const float bias = layout.has(Array::Bias) ? half_at(page[Array::Bias], cell) : 0;
  const int zero = page.layout.zero_code();
  const int64_t table = format.mode == PageMode::Lut
                            ? (int64_t{group} * format.segments + layout.segment_of(row))
                                  << format.bits
                            : 0;
  for (int i = 0; i < format.group; ++i) {
    const auto code = static_cast<int>(code_at(words, format.bits, i));
    const float level = format.mode == PageMode::Affine
                            ? static_cast<float>(code - zero)
                            : half_at(page[Array::Codebooks], table + code);
    values[i] = scale * level + bias;
  }
}

void decode_low_rank(const PageView& page, int row, std::span<float> values) {
  const PageLayout& layout = page.layout;
  const int size = layout.format.group;
  const int rank = layout.format.rank;
  std::vector<float> fixed(layout.fixed_basis() ? rank * size : 0);
  if (layout.fixed_basis()) fixed_basis(layout.format, fixed);
  for (int64_t group = 0; group < layout.groups; ++group) {
    const int64_t part = group * layout.format.segments + layout.segment_of(row);
    for (int i = 0; i < size; ++i) {
      float value = half_at(page[Array::Mean], part * size + i);
      for (int r = 0; r < rank; ++r) {
        value += half_at(page[Array::Coeffs], (int64_t{row} * layout.groups + group) * rank + r) *
                 (layout.fixed_basis() ? fixed[r * size + i]
                                       : half_at(page[Array::Basis], (part * rank + r) * size + i));
      }
      values[group * size + i] = value;
    }
  }
}

}  // namespace

void decode_stored_row(const PageView& page, int row, std::span<float> values) {
  const PageLayout& layout = page.layout;
  if (layout.format.mode == PageMode::Escape) return decode_escape(page, row, values);
  if (layout.low_rank()) return decode_low_rank(page, row, values);
  const size_t size = layout.format.group;
  for (int group = 0; group < layout.groups; ++group) {
    decode_codes(page, row, group, values.subspan(group * size, size));
  }
}

void decode_page(const PageView& page, std::span<float> values) {
  const PageLayout& layout = page.layout;
  const int64_t row_step = layout.format.per_channel ? 1 : layout.head_size;
  const int64_t col_step = layout.format.per_channel ? layout.head_size : 1;
  std::vector<float> stored(layout.padded_cols());
  for (int row = 0; row < layout.rows; ++row) {
    decode_stored_row(page, row, stored);
    if (layout.format.mode == PageMode::Turbo3) rotate(stored, layout.format.group);
    for (int col = 0; col < layout.cols; ++col) {
      values[row * row_step + col * col_step] = stored[col];
    }
  }
}

}  // namespace packdot::kv
