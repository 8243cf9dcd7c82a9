#include "io/gguf_types.h"

#include <array>
#include <bit>
#include <utility>

#include "core/check.h"
#include "formats/catalog.h"
#include "io/input_file.h"

namespace packdot::gguf {
namespace {

constexpr std::array<std::pair<uint32_t, TensorType>, 7> kUnsupportedTypes = {{
    {9, {"q8_1", 32, 36}},
    {24, {"i8", 1, 1}},
    {25, {"i16", 1, 2}},
    {26, {"i32", 1, 4}},
    {27, {"i64", 1, 8}},
    {28, {"f64", 1, 8}},
    {36, {"i2_s", 1, 0}},
}};

}  // namespace

uint64_t TensorType::nbytes(std::span<const int64_t> shape) const {
  const int64_t cols = row_length(shape);
  check(cols % block_elements == 0, "its rows of {} are not a multiple of the {} block of {}", cols,
        name, block_elements);
  return element_count(shape) / block_elements * block_bytes;
}

TensorType tensor_type(Format format) {
  const FormatInfo& info = format_info(format);
  return {info.name, info.block_elements, info.block_bytes, format};
}

TensorType tensor_type(uint32_t id) {
  if (const auto format = format_from_gguf_id(id)) return tensor_type(*format);
  for (const auto& [known, type] : kUnsupportedTypes) {
    if (known == id) return type;
  }
  fail("unknown tensor type {}", id);
}

int64_t alignment(const Metadata& metadata) {
  const int64_t value = metadata.integer("general.alignment").value_or(32);
  check_count("general.alignment", value, 64 << 20);
  // The specification asks for the first, and ggml for the second.
  check(value % 8 == 0 || std::has_single_bit(static_cast<uint64_t>(value)),
        "general.alignment must be a multiple of 8 or a power of two, not {}", value);
  return value;
}

std::string scale_name(std::string_view weight_name) {
  if (!weight_name.ends_with(".weight")) return {};
  return fmt::format("{}.scale", weight_name.substr(0, weight_name.rfind('.')));
}

}  // namespace packdot::gguf
