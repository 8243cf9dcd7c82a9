#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/check.h"
#include "core/hadamard.h"
#include "core/math.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "formats/codec.h"
#include "formats/quantizers.h"
#include "formats/rotated.h"
#include "formats/tensor_scale.h"

namespace packdot {

PackedMatrix build_matrix(const PackedMatrix& like, int threads,
                          const std::function<RowMaker(Layout)>& start) {
  PackedMatrix matrix = like;
  const PackedSizes sizes = packed_sizes(matrix);
  const auto memory = allocate_host(sizes.data + sizes.scales + sizes.zeros);
  std::byte* data = memory.get();
  const PackedArrays arrays{data, data + sizes.data, data + sizes.data + sizes.scales};
  std::memset(arrays.zeros, 0, sizes.zeros);
  matrix.data = {arrays.data, arrays.scales};
  matrix.scales = {arrays.scales, arrays.zeros};
  matrix.zeros = {arrays.zeros, arrays.zeros + sizes.zeros};
  matrix.owner = memory;

  const Storage& storage = codec_of(like.format).storage;
  const Layout layout = storage.layout(matrix);
  parallel_for(like.rows, rows_in_run(like.cols), threads, [&](int64_t row, int64_t end) {
    const RowMaker make = start(layout);
    UnpackedRow unpacked(layout, like.cols);
    for (; row < end; ++row) {
      make(row, unpacked);
      storage.pack(unpacked, matrix, row, arrays);
      if (stores_row_scales(like)) store_float(arrays.scales, DType::F32, row, unpacked.row_scale);
    }
  });
  return matrix;
}

void check_writable(Format format) {
  check(!format_info(format).read_only, "packdot runs {}, but does not quantise to it",
        format_info(format).name);
}

PackedMatrix quantize_scaled(const PackedMatrix& source, float multiplier, int rotation,
                             Format format, const QuantizeOptions& options) {
  check_writable(format);
  const RowSource rows({source});
  Quantizer* const quantize_row = codec_of(format).quantize;
  PackedMatrix like = new_matrix(format, source.rows, source.cols, options.group);
  like.multiplier = multiplier;
  return build_matrix(like, options.threads, [&](Layout layout) -> RowMaker {
    return [&, layout, unpacked = UnpackedRow(rows.layout(), source.cols),
            values = std::vector<float>(round_up(source.cols, layout.group))](
               int64_t row, UnpackedRow& out) mutable {
      rows.unpack(row, unpacked);
      decode_row(rows.layout(), unpacked, std::span(values).first(source.cols));
      if (rotation > 0) rotate(std::span(values).first(source.cols), rotation);
      check(std::isfinite(largest_magnitude(values)),
            "cannot quantise row {}: it has a weight that is not finite", row);
      if (multiplier != 1) {
        for (float& value : values) value /= multiplier;
      }
      quantize_row(layout, values, out);
    };
  });
}

PackedMatrix quantize_rotated(const PackedMatrix& source, int rotation, Format format,
                              const QuantizeOptions& options) {
  return quantize_scaled(source, tensor_scale(source, format, options.threads), rotation, format,
                         options);
}

PackedMatrix quantize(const PackedMatrix& source, Format format, const QuantizeOptions& options) {
  if (!is_plain_fp8(source.format) || !is_plain_fp8(format))
    return quantize_rotated(source, 0, format, options);
  PackedMatrix same_bytes = owning_copy(source);
  same_bytes.format = format;
  return same_bytes;
}

PackedMatrix quantize(std::span<const float> values, int64_t rows, int64_t cols, Format format,
                      const QuantizeOptions& options) {
  return quantize({.rows = rows, .cols = cols, .data = std::as_bytes(values)}, format, options);
}

}  // namespace packdot
