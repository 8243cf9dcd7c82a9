#include "core/hadamard.h"

#include <array>
#include <cmath>

namespace packdot {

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

}  // namespace packdot
