#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

namespace packdot {

/// Writes a row-major f32 array for numpy.load, whole or not at all.
void write_npy(const std::filesystem::path& path, std::span<const float> values,
               const std::vector<int64_t>& shape);

}  // namespace packdot
