#include "formats/kv/transforms.h"

#include <bit>
#include <cmath>
#include <numbers>

namespace packdot::kv {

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
