#include "io/quantized/module.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "core/floats.h"
#include "core/math.h"
#include "core/names.h"
#include "formats/groups.h"
#include "formats/scales.h"

namespace packdot::quantized {

Module::Module(std::string weight, StoredTensors& stored)
    : weight_(std::move(weight)),
      stem_(weight_.substr(0, weight_.rfind(".weight"))),
      stored_(stored) {}

std::string Module::name_of(std::string_view ending) const {
  return (ending.starts_with('.') ? stem_ : weight_) + std::string(ending);
}

StoredTensor Module::take(std::string_view ending, std::initializer_list<std::string_view> types,
                          const std::optional<Shape>& shape) {
  const std::string name = name_of(ending);
  check(has(ending), "tensor {} is missing", name);
  StoredTensor tensor = std::move(stored_.extract(name).mapped());
  check(std::ranges::count(types, tensor.type) > 0, "tensor {} has the unsupported type {}", name,
        upper_case(tensor.type));
  check(!shape || tensor.shape == shape, "tensor {} has the shape [{}], not [{}]", name,
        fmt::join(tensor.shape, ", "), fmt::join(shape.value_or(Shape()), ", "));
  check(tensor.data.size() > 0, "tensor {} is empty", name);
  taken_bytes_ += tensor.data.size();
  return tensor;
}

StoredTensor Module::take_matrix(std::string_view ending, std::string_view type, size_t most_rank) {
  StoredTensor tensor = take(ending, {type});
  check(tensor.shape.size() >= 2 && tensor.shape.size() <= most_rank, "tensor {} must be a matrix",
        tensor.name);
  return tensor;
}

CheckpointTensor Module::tensor(Shape shape, const PackedMatrix& like,
                                std::function<PackedMatrix()> read) {
  about("tensor " + weight_, [&] { packed_sizes(like); });
  rounds_scales_ = like.scale_type == DType::F32 && narrows_scales(like);
  return {weight_, std::move(shape), std::string(format_info(like.format).name), taken_bytes_,
          [name = weight_, read = std::move(read)] { return about("tensor " + name, read); }};
}

std::vector<float> floats_in(const StoredTensor& tensor) {
  if (tensor.format) return dequantize(tensor.matrix());
  const FileBytes stored = tensor.data.read();
  std::vector<float> values(stored.bytes.size());
  std::ranges::transform(stored.bytes, values.begin(), [](std::byte byte) {
    return 2 * e8m0_scale(std::to_integer<uint32_t>(byte));
  });
  return values;
}

std::vector<int32_t> integers_in(const StoredTensor& tensor) {
  const FileBytes stored = tensor.data.read();
  std::vector<int32_t> values(element_count(tensor.shape));
  const size_t size = stored.bytes.size() / values.size();
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = load_unaligned<int32_t>(&stored.bytes[i * size]);
  return values;
}

bool is_all_zero(const StoredTensor& tensor) {
  const FileBytes stored = tensor.data.read();
  return std::ranges::count(stored.bytes, std::byte{0}) == std::ssize(stored.bytes);
}

DType float_type_of(const StoredTensor& tensor) {
  return tensor.type == "f16" ? DType::F16 : tensor.type == "bf16" ? DType::BF16 : DType::F32;
}

Tiling::Tiling(const Shape& weights, Tile tile)
    : rows(weights[weights.size() - 2]),
      cols(weights.back()),
      tile(tile),
      down(ceil_div(rows, tile.rows)),
      across(ceil_div(cols, tile.cols)) {}

Tiling::Tiling(const Shape& weights, const StoredTensor& scales, std::vector<Tile> declared)
    : Tiling(weights, Tile{1, 1}) {
  const size_t axis = weights.size() - 2;
  const int64_t experts = axis == 0 ? 1 : weights[0];
  const int64_t stored_down = scales.shape.size() > axis ? scales.shape[axis] : 1;
  declared.insert(declared.begin(), {{rows, cols}, {1, cols}});
  for (const Tile& each : declared) {
    *this = Tiling(weights, each);
    if (down == stored_down && experts * down * across == element_count(scales.shape)) return;
  }
  fail("tensor {} has the shape [{}], which fits no declared group or block of [{}]", scales.name,
       fmt::join(scales.shape, ", "), fmt::join(weights, ", "));
}

int Tiling::group() const {
  // A larger one would save little, and could pad the rows much.
  constexpr int kLargest = 128;
  return spans_rows() ? kLargest
                      : static_cast<int>(std::min<int64_t>(tile.cols & -tile.cols, kLargest));
}

CodeReader codes_in_rows(const StoredTensor& tensor, int bits, uint8_t flip) {
  const FileBytes stored = tensor.data.read();
  const size_t pitch = stored.bytes.size() / row_count(tensor.shape);
  return [=](int64_t row, std::span<uint8_t> codes) {
    const auto* from = reinterpret_cast<const uint8_t*>(&stored.bytes[row * pitch]);
    if (bits == 8) {
      std::transform(from, from + codes.size(), codes.begin(),
                     [=](uint8_t code) { return code ^ flip; });
    } else {
      for (size_t i = 0; i < codes.size(); ++i) codes[i] = from[i / 2] >> (i % 2 * 4) & 15;
    }
  };
}

PackedMatrix grouped_matrix(const PackedMatrix& like, const CodeReader& codes, const Tiling& tiling,
                            const std::vector<float>& scales, const std::vector<uint8_t>& zeros) {
  return build_matrix(like, 0, [&](Layout layout) -> RowMaker {
    const uint8_t middle = 1 << (scheme_of(layout.scheme).bits - 1);
    return [&, middle, read = codes, own = std::vector<float>(ceil_div(like.cols, like.group))](
               int64_t row, UnpackedRow& out) mutable {
      read(row, std::span(out.codes).first(like.cols));
      for (int64_t g = 0; g < std::ssize(own); ++g) {
        const int64_t at = tiling.index(row, g * like.group);
        own[g] = scales[at];
        out.offsets[g] = zeros.empty() ? middle : zeros[at];
      }
      set_group_scales(like, own, out);
    };
  });
}

}  // namespace packdot::quantized
