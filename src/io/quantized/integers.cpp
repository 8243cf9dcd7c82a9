#include <algorithm>
#include <numeric>

#include "core/floats.h"
#include "core/math.h"
#include "formats/codec.h"
#include "io/quantized/methods.h"
#include "io/sorted_columns.h"

namespace packdot::quantized {
namespace {

/// What differs among the methods with zero points. Scales and zero points lie as `tiling` says.
struct ZeroPointWeights {
  int bits;
  Shape shape;
  Tiling tiling;
  DType scale_type;
  std::function<CodeReader()> codes;
  std::function<std::vector<float>()> scales;
  std::function<std::vector<uint8_t>()> zeros;
};

/// The columns in the order of their groups, or nothing if they are in it already.
std::vector<int32_t> sorted_by_group(const StoredTensor& group_of_each, int64_t group) {
  const std::vector<int32_t> groups = integers_in(group_of_each);
  std::vector<int32_t> columns(groups.size());
  std::iota(columns.begin(), columns.end(), 0);
  std::ranges::stable_sort(columns, {}, [&](int32_t col) { return groups[col]; });
  for (int64_t c = 0; c < std::ssize(columns); ++c) {
    check(groups[columns[c]] == c / group, "tensor {} does not put {} columns in each group",
          group_of_each.name, group);
  }
  return std::ranges::is_sorted(columns) ? std::vector<int32_t>() : columns;
}

/// `order` is the ending of the tensor that may give each column's group.
CheckpointTensor finish(Module& module, const ZeroPointWeights& weights, std::string_view order) {
  const int64_t cols = weights.shape.back();
  std::vector<int32_t> columns;
  if (module.has(order))
    columns =
        sorted_by_group(module.take(order, {"i32", "i64"}, Shape{cols}), weights.tiling.tile.cols);
  const PackedMatrix like = {.format = weights.bits == 4 ? Format::Q4_ZP : Format::Q8_ZP,
                             .rows = row_count(weights.shape),
                             .cols = cols,
                             .group = weights.tiling.group(),
                             .scale_type = weights.scale_type};
  CheckpointTensor tensor = module.tensor(weights.shape, like, [=] {
    const CodeReader stored = weights.codes();
    const CodeReader sorted = [&, read = stored, plain = std::vector<uint8_t>(cols)](
                                  int64_t row, std::span<uint8_t> codes) mutable {
      read(row, plain);
      std::ranges::transform(columns, codes.begin(), [&](int32_t col) { return plain[col]; });
    };
    return grouped_matrix(like, columns.empty() ? stored : sorted, weights.tiling, weights.scales(),
                          weights.zeros());
  });
  if (columns.empty()) return tensor;
  return with_sorted_columns(tensor, [read = tensor.read, columns] {
    return SortedMatrix{read(), columns};
  });
}

/// From [groups, rows], as GPTQ and AWQ have it, to [rows, groups].
template <class T>
std::vector<T> by_row(const Tiling& tiling, const auto& value_at) {
  std::vector<T> values(tiling.rows * tiling.across);
  for (int64_t row = 0; row < tiling.rows; ++row) {
    for (int64_t g = 0; g < tiling.across; ++g) values[row * tiling.across + g] = value_at(g, row);
  }
  return values;
}

/// The scales and zero points of GPTQ and AWQ. `place` gives a row's field in a word of zero
/// points.
ZeroPointWeights transposed_groups(Module& module, const Settings& settings, int bits,
                                   const Shape& shape, int (*place)(int)) {
  const int64_t rows = shape[0], cols = shape[1], each = 32 / bits;
  const StoredTensor scales = module.take_floats(".scales");
  const int64_t groups = row_count(scales.shape);
  // Some modules may have settings of their own, which their shapes then show.
  int64_t group = settings.codes.group > 0 ? settings.codes.group : cols;
  if (ceil_div(cols, group) != groups) group = cols / groups;
  check(group > 0 && ceil_div(cols, group) == groups && scales.shape == Shape{groups, rows} &&
            rows % each == 0,
        "tensor {} does not fit a matrix of {} by {}", scales.name, rows, cols);
  const StoredTensor zeros = module.take(".qzeros", {"i32"}, Shape{groups, rows / each});
  const Tiling tiling(shape, {1, group});
  // The one is added to the whole word, since GPTQModel subtracts it so.
  const uint32_t ones = settings.zeros_less_one ? UINT32_MAX / ((1U << bits) - 1) : 0;
  return {.bits = bits,
          .shape = shape,
          .tiling = tiling,
          .scale_type = float_type_of(scales),
          .scales =
              [=] {
                const std::vector<float> all = floats_in(scales);
                return by_row<float>(tiling,
                                     [&](int64_t g, int64_t row) { return all[g * rows + row]; });
              },
          .zeros =
              [=] {
                const std::vector<int32_t> all = integers_in(zeros);
                return by_row<uint8_t>(tiling, [&](int64_t g, int64_t row) {
                  return (all[(g * rows + row) / each] + ones) >>
                             (bits * place(static_cast<int>(row % each))) &
                         ((1U << bits) - 1);
                });
              }};
}

/// AWQ packs rows in the order 0 2 4 6 1 3 5 7.
int awq_place(int row) { return row / 2 + row % 2 * 4; }

}  // namespace

CheckpointTensor read_gptq(Module& module, const Settings& settings) {
  const StoredTensor words = module.take_matrix(".qweight", "i32");
  const int64_t rows = words.shape[1];
  // A module may have bits of its own.
  const int64_t bits = module.has(".qzeros") ? 32 * row_length(module.shape_of(".qzeros")) / rows
                                             : settings.codes.bits;
  check(bits == 4 || bits == 8, "tensor {} has codes of {} bits, which is not supported",
        words.name, bits);
  const int64_t each = 32 / bits;
  ZeroPointWeights weights =
      transposed_groups(module, settings, static_cast<int>(bits), {rows, words.shape[0] * each},
                        [](int row) { return row; });
  weights.codes = [=]() -> CodeReader {
    return [=, stored = words.data.read()](int64_t row, std::span<uint8_t> codes) {
      for (int64_t i = 0; i < words.shape[0]; ++i) {
        const auto word = load_unaligned<uint32_t>(&stored.bytes[4 * (i * rows + row)]);
        for (int64_t j = 0; j < each; ++j)
          codes[i * each + j] = word >> (bits * j) & ((1U << bits) - 1);
      }
    };
  };
  return finish(module, weights, ".g_idx");
}

CheckpointTensor read_awq(Module& module, const Settings& settings) {
  const StoredTensor words = module.take_matrix(".qweight", "i32");
  const int64_t cols = words.shape[0], across = words.shape[1];
  ZeroPointWeights weights = transposed_groups(module, settings, 4, {8 * across, cols}, awq_place);
  weights.codes = [=]() -> CodeReader {
    // Eight rows share their words, which lie far apart.
    return [=, stored = words.data.read(), held = int64_t{-1},
            shared = std::vector<uint32_t>(cols)](int64_t row, std::span<uint8_t> codes) mutable {
      if (std::exchange(held, row / 8) != row / 8) {
        for (int64_t k = 0; k < cols; ++k)
          shared[k] = load_unaligned<uint32_t>(&stored.bytes[4 * (k * across + held)]);
      }
      const int shift = 4 * awq_place(static_cast<int>(row % 8));
      std::ranges::transform(shared, codes.begin(),
                             [=](uint32_t word) { return word >> shift & 15; });
    };
  };
  return finish(module, weights, ".g_idx");
}

CheckpointTensor read_packed_integers(Module& module, const Settings& settings) {
  const StoredTensor words = module.take_matrix("_packed", "i32");
  const std::vector<int32_t> stated = integers_in(module.take("_shape", {"i32", "i64"}, Shape{2}));
  const int64_t rows = stated[0], cols = stated[1];
  const int bits = words.shape[1] == ceil_div(cols, 8) ? 4 : 8, each = 32 / bits;
  check(words.shape == Shape{rows, ceil_div(cols, each)},
        "tensor {} has neither 4 nor 8 bits for each weight of {} by {}", words.name, rows, cols);
  const StoredTensor scales = module.take_floats("_scale");
  const Tiling tiling({rows, cols}, scales, settings.tiles);
  std::optional<StoredTensor> zeros;
  if (module.has("_zero_point"))
    zeros = module.take("_zero_point", {"i32"}, Shape{ceil_div(tiling.down, each), tiling.across});
  const auto read_zeros = [=] {
    if (!zeros) return std::vector<uint8_t>();
    const std::vector<int32_t> all = integers_in(*zeros);
    return by_row<uint8_t>(
        Tiling({tiling.down, cols}, {1, tiling.tile.cols}), [&](int64_t g, int64_t row) {
          return all[row / each * tiling.across + g] >> (row % each * bits) & ((1 << bits) - 1);
        });
  };
  return finish(module,
                {bits,
                 {rows, cols},
                 tiling,
                 float_type_of(scales),
                 [=] { return codes_in_rows(words, bits); },
                 [=] { return floats_in(scales); },
                 read_zeros},
                "_g_idx");
}

CheckpointTensor read_int8(Module& module, const Settings& settings) {
  const StoredTensor bytes = module.take_matrix("", "i8");
  const StoredTensor scales = module.take_floats("_scale");
  const Tiling tiling(bytes.shape, scales, settings.tiles);
  std::optional<StoredTensor> zeros;
  if (module.has("_zero_point")) zeros = module.take("_zero_point", {"i8"}, scales.shape);
  if (zeros && is_all_zero(*zeros)) zeros.reset();
  const auto codes = [=] { return codes_in_rows(bytes, 8, 0x80); };
  if (zeros || !tiling.spans_rows() || !settings.int8_activations) {
    const auto read_zeros = [=] {
      std::vector<uint8_t> all(zeros ? zeros->data.size() : 0);
      if (zeros) codes_in_rows(*zeros, 8, 0x80)(0, all);
      return all;
    };
    return finish(module,
                  {8, bytes.shape, tiling, float_type_of(scales), codes,
                   [=] { return floats_in(scales); }, read_zeros},
                  "_g_idx");
  }
  const PackedMatrix like = {Format::W8A8, tiling.rows, tiling.cols};
  return module.tensor(bytes.shape, like, [=] {
    const CodeReader read = codes();
    const std::vector<float> all = floats_in(scales);
    return build_matrix(like, 0, [&](Layout) -> RowMaker {
      return [&](int64_t row, UnpackedRow& out) {
        read(row, std::span(out.codes).first(like.cols));
        out.row_scale = all[tiling.index(row, 0)];
      };
    });
  });
}

CheckpointTensor read_mlx(Module& module, const Settings& settings) {
  const auto own = settings.exceptions.find(module.stem());
  const auto [bits, group] = own == settings.exceptions.end() ? settings.codes : own->second;
  const StoredTensor words = module.take_matrix("", "u32", 3);
  Shape shape = words.shape, groups = words.shape;
  shape.back() *= 32 / bits;
  groups.back() = shape.back() / group;
  const StoredTensor scales = module.take_floats(".scales", groups);
  const StoredTensor biases = module.take(".biases", {scales.type}, groups);
  const PackedMatrix like = {.format = parse_format(fmt::format("q{}_affine", bits)),
                             .rows = row_count(shape),
                             .cols = shape.back(),
                             .group = static_cast<int>(group),
                             .scale_type = float_type_of(scales)};
  return module.tensor(shape, like, [=] {
    const auto arrays = std::make_shared<std::array<FileBytes, 3>>(
        std::array{words.data.read(), scales.data.read(), biases.data.read()});
    PackedMatrix matrix = like;
    matrix.data = (*arrays)[0].bytes;
    matrix.scales = (*arrays)[1].bytes;
    matrix.zeros = (*arrays)[2].bytes;
    matrix.owner = arrays;
    return matrix;
  });
}

}  // namespace packdot::quantized
