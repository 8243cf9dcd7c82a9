// NumPy's .npy files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "packdot/export.h"

namespace packdot {

struct NpyArray {
  std::vector<int64_t> shape;
  std::vector<float> values;  ///< row-major
};

/// Takes little-endian f16, f32 and f64, in either order.
PACKDOT_API NpyArray read_npy(const std::filesystem::path& path);

/// Writes a row-major f32 array for numpy.load, whole or not at all.
PACKDOT_API void write_npy(const std::filesystem::path& path, std::span<const float> values,
                           const std::vector<int64_t>& shape);

}  // namespace packdot
