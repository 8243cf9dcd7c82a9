// Copies between host vectors and a device.
#pragma once

#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "packdot/device.h"

namespace packdot {

/// Takes floats or int32_t.
template <class T>
Buffer to_device(const Device& device, const std::vector<T>& values, int64_t rows = 1) {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, int32_t>);
  Buffer buffer = device.allocate(std::is_same_v<T, float> ? DType::F32 : DType::I32, rows,
                                  std::ssize(values) / rows);
  device.upload(buffer, std::as_bytes(std::span(values)));
  return buffer;
}

/// The tensor is F32 and contiguous.
inline std::vector<float> to_host(const Device& device, const Tensor& tensor) {
  std::vector<float> values(tensor.rows * tensor.cols);
  device.download(tensor, std::as_writable_bytes(std::span(values)));
  return values;
}

}  // namespace packdot
