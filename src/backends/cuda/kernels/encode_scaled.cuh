// Escape, affine and turbo3 pages. They equal the host's byte for byte, so every operation that
// rounds, or that chooses between 0 and -0, is done in the order of formats/kv/encode_scaled.cpp.
#pragma once

#include "backends/cuda/kernels/page_writer.cuh"

namespace packdot::cuda {

/// Combines `at(i)` in four interleaved runs, and then those with the rest, as the host's vectors
/// do.
template <class At, class Combine>
PACKDOT_DEVICE float fold_in_fours(int count, float first, At at, Combine combine) {
  float lanes[4] = {first, first, first, first};
  int i = 0;
  for (; i + 4 <= count; i += 4) {
#pragma unroll
    for (int j = 0; j < 4; ++j) lanes[j] = combine(lanes[j], at(i + j));
  }
  float all = combine(combine(lanes[0], lanes[1]), combine(lanes[2], lanes[3]));
  for (; i < count; ++i) all = combine(all, at(i));
  return all;
}

PACKDOT_DEVICE float2 extremes(const float* values, int count) {
  const auto at = [&](int i) { return values[i]; };
  return {fold_in_fours(count, values[0], at, [](float a, float b) { return b < a ? b : a; }),
          fold_in_fours(count, values[0], at, [](float a, float b) { return b > a ? b : a; })};
}

template <class At>
PACKDOT_DEVICE float norm_of(int count, At at) {
  return sqrtf(fold_in_fours(
      count, 0.0F, [&](int i) { return at(i) * at(i); }, Sum()));
}

PACKDOT_DEVICE void encode_escape(const PageWriter& page) {
  const int size = page.layout.cols;
  const EscapeType type = page.layout.format.escape;
  std::byte* numbers = page[kv::Array::Escape];
  if (type != EscapeType::Int8) {
    const Rows rows = {numbers, 0, type == EscapeType::F16 ? DType::F16 : DType::F32};
    return in_block(page.cells() * size,
                    [&](int i) { store_element(rows, 0, i, page.cell(i / size)[i % size]); });
  }
  in_block(page.cells(), [&](int row) {
    float* values = page.cell(row);
    const float2 range = extremes(values, size);
    const float scale = fmaxf(fmaxf(-range.x, range.y) / kv::kInt8Reach, kv::kLeastScale);
    page.put_half(kv::Array::Scales, row, scale);
    values[size] = widen_f16(pack_f16x2(scale, 0.0F));
  });
  in_block(page.cells() * size, [&](int i) {
    const float* values = page.cell(i / size);
    const int level = values[size] == 0.0F ? 0 : __float2int_rn(values[i % size] / values[size]);
    numbers[i] = static_cast<std::byte>(min(max(level, -kv::kInt8Reach), kv::kInt8Reach));
  });
}

PACKDOT_DEVICE void encode_affine(const PageWriter& page) {
  const PageFormat& format = page.layout.format;
  const int size = format.group;
  const int zero = page.layout.zero_code();
  const auto reach = static_cast<float>(format.symmetric ? zero : (1 << format.bits) - 1);
  in_block(page.cells(), [&](int index) {
    float* values = page.cell(index);
    const auto [low, high] = extremes(values, size);
    values[size] = format.symmetric ? 0.0F : low;
    values[size + 1] =
        fmaxf((format.symmetric ? fmaxf(-low, high) : high - low) / reach, kv::kLeastScale);
    page.put_half(kv::Array::Scales, index, values[size + 1]);
    if (!format.symmetric) page.put_half(kv::Array::Bias, index, low);
  });
  page.put_codes([&](int index, float value) {
    const float* fit = page.cell(index) + size;
    return __float2int_rn((value - fit[0]) / fit[1]) + zero;
  });
}

struct Centroid {
  int code;
  float level;
};

PACKDOT_DEVICE Centroid nearest_centroid(float value) {
  constexpr auto kLevels = kv::kCentroids;
  Centroid found = {0, kLevels[0]};
#pragma unroll
  for (int i = 1; i < 8; ++i) {
    if (value > (kLevels[i - 1] + kLevels[i]) / 2) {
      found = {i, found.level + (kLevels[i] - kLevels[i - 1])};
    }
  }
  return found;
}

PACKDOT_DEVICE void encode_turbo3(const PageWriter& page) {
  const int size = page.layout.format.group, shift = __ffs(size) - 1;
  const float root = sqrtf(static_cast<float>(size));
  const auto for_values = [&](auto body) {
    in_block(page.cells() * size, [&](int i) { body(page.cell(i >> shift), i & (size - 1)); });
  };
  for (int half = 1; half < size; half *= 2) {
    for_values([&](float* values, int i) {
      if ((i & half) != 0) return;
      const float low = values[i], high = values[i + half];
      values[i] = low + high, values[i + half] = low - high;
    });
  }
  for_values([&](float* values, int i) { values[i] /= root; });
  in_block(page.cells(), [&](int index) {
    float* values = page.cell(index);
    values[size] = norm_of(size, [&](int i) { return values[i]; });
  });
  for_values([&](float* values, int i) {
    values[i] = root * values[i] / fmaxf(values[size], kv::kLeastNorm);
  });
  in_block(page.cells(), [&](int index) {
    const float* values = page.cell(index);
    const float coded = norm_of(size, [&](int i) { return nearest_centroid(values[i]).level; });
    page.put_half(kv::Array::Scales, index, values[size] / fmaxf(coded, kv::kLeastNorm));
  });
  page.put_codes([](int, float value) { return nearest_centroid(value).code; });
  if (threadIdx.x == 0) {
    constexpr auto kLevels = kv::kCentroids;
#pragma unroll
    for (int i = 0; i < 8; ++i) page.put_half(kv::Array::Codebooks, i, kLevels[i]);
  }
}

}  // namespace packdot::cuda
