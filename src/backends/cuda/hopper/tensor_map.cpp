#include "backends/cuda/hopper/tensor_map.h"

#include <algorithm>

#include "backends/cuda/driver.h"
#include "core/check.h"
#include "core/math.h"

namespace packdot::cuda {
namespace {

CUtensorMapDataType type_of(int element_bytes) {
  switch (element_bytes) {
    case 1: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2: return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case 4: return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    default: return CU_TENSOR_MAP_DATA_TYPE_UINT64;
  }
}

CUtensorMapSwizzle swizzle_of(const BoxedRows& rows) {
  if (!rows.swizzled) return CU_TENSOR_MAP_SWIZZLE_NONE;
  return rows.box[0] * rows.element_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                : CU_TENSOR_MAP_SWIZZLE_128B;
}

}  // namespace

CUtensorMap tensor_map(const BoxedRows& rows) {
  static auto* const encode = PACKDOT_DRIVER_CALL(cuTensorMapEncodeTiled);
  std::array<cuuint64_t, 3> size{};
  std::array<cuuint32_t, 3> box = {1, 1, 1};
  const std::array<cuuint32_t, 3> steps = box;
  std::ranges::copy(rows.size, size.begin());
  std::ranges::copy(rows.box, box.begin());
  // A tensor of one row may have any pitch, but a map may not.
  const cuuint64_t pitch =
      size[1] > 1 || size[2] > 1 ? rows.pitch : round_up(rows.size[0] * rows.element_bytes, 16);
  const std::array<cuuint64_t, 2> pitches = {pitch, pitch * size[1]};
  CUtensorMap map;
  const CUresult status = encode(
      &map, type_of(rows.element_bytes), size[2] == 0 ? 2 : 3, const_cast<std::byte*>(rows.data),
      size.data(), pitches.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      swizzle_of(rows), CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status == CUDA_SUCCESS, "cuda: error {} while mapping {} rows that are {} bytes apart",
        static_cast<int>(status), size[1], pitch);
  return map;
}

CUtensorMap windows_map(const BoxedRows& pixels, int64_t width) {
  static auto* const encode = PACKDOT_DRIVER_CALL(cuTensorMapEncodeIm2col);
  const auto [channels, count, unused] = pixels.size;
  std::array<cuuint64_t, 4> size{};
  std::array<cuuint64_t, 3> pitches{};
  std::ranges::copy(std::array{channels, width, count / width, int64_t{1}}, size.begin());
  std::ranges::copy(std::array{pixels.pitch, pixels.pitch * width, pixels.pitch * count},
                    pitches.begin());
  // A window's corner lies one above and to the left of its pixel, from the first to the last.
  const std::array corner = {-1, -1};
  const std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, type_of(pixels.element_bytes), size.size(), const_cast<std::byte*>(pixels.data),
             size.data(), pitches.data(), corner.data(), corner.data(), pixels.box[0],
             pixels.box[1], steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(pixels),
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status == CUDA_SUCCESS, "cuda: error {} while mapping a picture of {} x {} x {}",
        static_cast<int>(status), size[2], width, channels);
  return map;
}

}  // namespace packdot::cuda
