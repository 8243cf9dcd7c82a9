#pragma once

#include <memory>
#include <random>
#include <vector>

#include "core/floats.h"
#include "formats/catalog.h"

namespace packdot {

/// Q4_ZP as ONNX files have it, whose scales and zero points no quantiser here writes.
inline PackedMatrix onnx_matrix(int64_t rows, int64_t cols, DType scale_type, DType zero_type) {
  PackedMatrix matrix = {.format = Format::Q4_ZP,
                         .rows = rows,
                         .cols = cols,
                         .group = 32,
                         .scale_type = scale_type,
                         .zero_type = zero_type};
  const PackedSizes sizes = packed_sizes(matrix);
  const auto bytes =
      std::make_shared<std::vector<std::byte>>(sizes.data + sizes.scales + sizes.zeros);
  std::minstd_rand random;
  for (std::byte& byte : *bytes) byte = static_cast<std::byte>(random() >> 8);
  const auto floats = [&](size_t first, size_t size, DType type) {
    for (int64_t i = 0; is_float(type) && i < static_cast<int64_t>(size) / size_of(type); ++i) {
      store_float(&(*bytes)[first], type, i, std::uniform_real_distribution<float>(0, 9)(random));
    }
    return std::span(*bytes).subspan(first, size);
  };
  matrix.data = std::span(*bytes).first(sizes.data);
  matrix.scales = floats(sizes.data, sizes.scales, scale_type);
  matrix.zeros = floats(sizes.data + sizes.scales, sizes.zeros, zero_type);
  matrix.owner = bytes;
  return matrix;
}

/// One for each format and each kind of scale and zero point. Those that can have rows of any
/// length end inside a group.
inline std::vector<PackedMatrix> matrices_of_every_kind(int64_t rows) {
  std::vector<PackedMatrix> all;
  for (const FormatInfo& info : all_formats()) {
    all.push_back(random_matrix(info.format, rows, info.block_elements == 1 ? 775 : 768, 1));
  }
  for (const DType scale : {DType::F16, DType::BF16, DType::F32}) {
    for (const DType zero : {DType::U8, DType::F16, DType::F32}) {
      all.push_back(onnx_matrix(rows, 775, scale, zero));
    }
  }
  all.push_back(all.back());
  all.back().zeros = {};
  std::vector<PackedMatrix> experts = {random_matrix(Format::NVFP4, 1, 768, 1),
                                       random_matrix(Format::NVFP4, rows - 1, 768, 2)};
  experts[0].multiplier = 0.375F;
  if (rows > 1) all.push_back(stack_rows(experts));
  all.push_back(all.front());
  all.back().transposed = true;
  return all;
}

}  // namespace packdot
