#include <algorithm>

#include "core/memory.h"
#include "formats/codec.h"
#include "io/quantized/methods.h"
#include "io/tensor_scales.h"

namespace packdot::quantized {

CheckpointTensor read_fp8(Module& module, const Settings& settings) {
  StoredTensor bytes = module.take_matrix("", "f8_e4m3", 3);
  // Despite its name, the first multiplies too.
  const StoredTensor scales = module.take(module.has("_scale_inv") ? "_scale_inv" : "_scale",
                                          {"f16", "bf16", "f32", "f8_e8m0"});
  const Tiling tiling(bytes.shape, scales, settings.tiles);
  PackedMatrix like = {Format::F8_E4M3, row_count(bytes.shape), tiling.cols};
  if (tiling.spans_rows()) {
    bytes.format = like.format;
    return module.tensor(bytes.shape, like, [=] {
      const std::vector<float> stored = floats_in(scales);
      std::vector<float> of_rows(like.rows);
      for (int64_t row = 0; row < like.rows; ++row) of_rows[row] = stored[tiling.index(row, 0)];
      return with_multipliers(bytes.matrix(), of_rows);
    });
  }
  like.format = Format::F8_GROUPS;
  like.group = tiling.group();
  like.scale_type = DType::F32;
  return module.tensor(bytes.shape, like, [=] {
    return grouped_matrix(like, codes_in_rows(bytes, 8), tiling, floats_in(scales));
  });
}

CheckpointTensor read_nvfp4(Module& module, const Settings& settings) {
  constexpr int kGroup = 16;
  const bool divides = settings.method == Method::CompressedTensors;
  const StoredTensor pairs = module.take_matrix(divides ? "_packed" : "", "u8");
  const PackedMatrix like = {Format::NVFP4, pairs.shape[0], 2 * pairs.shape[1]};
  const StoredTensor scales =
      module.take("_scale", {"f8_e4m3"}, Shape{like.rows, like.cols / kGroup});
  const StoredTensor global = module.take_floats(divides ? "_global_scale" : "_scale_2");
  check(element_count(global.shape) == 1, "tensor {} must have one element", global.name);
  return module.tensor({like.rows, like.cols}, like, [=] {
    const CodeReader read_codes = codes_in_rows(pairs, 4), read_scales = codes_in_rows(scales, 8);
    const PackedMatrix matrix = build_matrix(like, 0, [&](Layout) -> RowMaker {
      return [&, own = std::vector<uint8_t>(like.cols / kGroup)](int64_t row,
                                                                 UnpackedRow& out) mutable {
        read_codes(row, std::span(out.codes).first(like.cols));
        read_scales(row, own);
        check(std::ranges::max(own) < 0x7F, "row {} has a scale that is negative or not finite",
              row);
        std::ranges::copy(own, out.scales.begin());
      };
    });
    const float factor = floats_in(global)[0];
    return with_multipliers(matrix, {divides ? 1 / factor : factor});
  });
}

CheckpointTensor read_mxfp4(Module& module, const Settings& /*settings*/) {
  constexpr int kGroup = 32;
  const StoredTensor blocks = module.take("_blocks", {"u8"});
  check(blocks.shape.size() == 4 && blocks.shape[3] == kGroup / 2,
        "tensor {} must be [experts, rows, blocks, {}]", blocks.name, kGroup / 2);
  const Shape groups(blocks.shape.begin(), blocks.shape.end() - 1);
  const StoredTensor scales = module.take("_scales", {"u8"}, groups);
  const PackedMatrix like = {Format::MXFP4, groups[0] * groups[1], groups[2] * kGroup};
  return module.tensor({groups[0], groups[1], like.cols}, like, [=] {
    const FileBytes pairs = blocks.data.read(), exponents = scales.data.read();
    const size_t count = exponents.bytes.size(), bytes = count * (1 + kGroup / 2);
    const std::shared_ptr<std::byte> memory = allocate_host(bytes);
    // A byte holds neighbours here, and codes j and j + 16 in GGUF.
    std::byte* to = memory.get();
    for (size_t block = 0; block < count; ++block) {
      const std::byte* from = &pairs.bytes[block * kGroup / 2];
      *to++ = exponents.bytes[block];
      for (int j = 0; j < kGroup / 4; ++j) {
        const std::byte low = from[j], high = from[kGroup / 4 + j];
        *to++ = (low & std::byte{0x0F}) | high << 4;
        *to++ = low >> 4 | (high & std::byte{0xF0});
      }
    }
    PackedMatrix matrix = like;
    matrix.data = {memory.get(), bytes};
    matrix.owner = memory;
    return matrix;
  });
}

}  // namespace packdot::quantized
