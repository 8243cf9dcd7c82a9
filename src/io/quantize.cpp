#include "packdot/quantize.h"

#include <utility>

#include "formats/unpack.h"
#include "io/input_file.h"
#include "io/recipe.h"

namespace packdot {

Checkpoint quantize(const Checkpoint& source, std::string_view type,
                    const QuantizeOptions& options) {
  const auto convert = [options](const CheckpointTensor& tensor, Format format) {
    PackedMatrix matrix = tensor.read();
    if (matrix.format == format && !matrix.transposed) {
      about("tensor " + tensor.name, [&] { check_finite(matrix, options.threads); });
      return matrix;
    }
    // The `.scale` tensor stays in the checkpoint, so it must stay out of the codes.
    const float multiplier = std::exchange(matrix.multiplier, 1.0F);
    matrix = about("tensor " + tensor.name, [&] { return quantize(matrix, format, options); });
    matrix.multiplier *= multiplier;
    return matrix;
  };
  return Recipe(type).apply(source, convert, options.group);
}

}  // namespace packdot
