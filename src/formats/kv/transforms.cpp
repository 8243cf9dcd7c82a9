#include "formats/kv/transforms.h"

#include <array>
#include <bit>
#include <cmath>
#include <numbers>

namespace packdot::kv {

void rotate(std::span<float> values, int group) {
  const size_t size = values.size();
  // The first two steps are too narrow for vectors, so they are taken together.
  const size_t done = group < 4 ? 1 : 4;
  for (size_t i = 0; done == 4 && i < size; i += 4) {
    const std::array pairs = {values[i] + values[i + 1], values[i] - values[i + 1],
                              values[i + 2] + values[i + 3], values[i + 2] - values[i + 3]};
    values[i] = pairs[0] + pairs[2];
    values[i + 1] = pairs[1] + pairs[3];
    values[i + 2] = pairs[0] - pairs[2];
    values[i + 3] = pairs[1] - pairs[3];
  }
  for (size_t half = done; half < static_cast<size_t>(group); half *= 2) {
    for (size_t first = 0; first < size; first += 2 * half) {
      for (size_t i = first; i < first + half; ++i) {
        const float low = values[i];
        values[i] = low + values[i + half];
        values[i + half] = low - values[i + half];
      }
    }
  }
  const float root = std::sqrt(static_cast<float>(group));
  for (float& value : values) value /= root;
}

void fixed_basis(const PageFormat& format, std::span<float> rows) {
  const double group = format.group;
  auto element = rows.begin();
  for (unsigned row = 1; row <= static_cast<unsigned>(format.rank); ++row) {
    for (unsigned j = 0; j < static_cast<unsigned>(format.group); ++j) {
      const double wave =
          format.basis == ProjectBasis::Hadamard
              ? 1 - 2 * (std::popcount(row & j) % 2)
              : std::numbers::sqrt2 * std::cos(std::numbers::pi * (j + 0.5) * row / group);
      *element++ = static_cast<float>(wave / std::sqrt(group));
    }
  }
}

}  // namespace packdot::kv
