#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <tuple>

#include "core/check.h"
#include "ops/linear_case.h"
#include "support/devices.h"

namespace packdot {

void PrintTo(const WeightKind& kind, std::ostream* out) { *out << kind.name; }

namespace {

using enum DType;
using enum Placing;

/// Batch sizes that back ends serve with different kernels.
constexpr int64_t kRegimes[] = {1, 5, 70};

class EveryFormat : public DeviceTest,
                    public testing::WithParamInterface<std::tuple<DeviceInfo, WeightKind>> {
 protected:
  void SetUp() override { open(std::get<DeviceInfo>(GetParam())); }

  void check_shapes(const WeightKind& kind) const {
    struct Shape {
      int64_t m, n, k;
      DType in, out;
      Placing placing;
    };
    constexpr Shape kShapes[] = {
        {1, 1030, 576, F32, F32, Packed},     {1, 65, 4131, BF16, F16, Misaligned},
        {2, 33, 4352, F16, F32, Packed},      {3, 1, 32, F32, BF16, Strided},
        {8, 130, 96, BF16, F32, Packed},      {9, 65, 2880, F32, F16, Strided},
        {17, 65, 577, F16, F16, Misaligned},  {33, 130, 256, BF16, BF16, Packed},
        {65, 33, 2880, F32, F32, Misaligned}, {129, 130, 301, F16, F32, Strided},
        {300, 65, 96, F32, F32, Packed},      {65, 1, 32, BF16, F32, Packed}};
    for (const auto& [m, n, k, in, out, placing] : kShapes) {
      expect_linear(device(), {.x = activations(in, m, kind.fit(k)),
                               .parts = {kind.random(n, k)},
                               .output = out,
                               .placing = placing});
    }
  }

  /// Each output is one weight, so none can be in the wrong place.
  void check_one_hot(const WeightKind& kind) const {
    for (const auto& [rows_per_call, k] : {std::pair{1, 256}, {8, 512}, {0, 512}}) {
      const auto one_hot = [](int64_t row, int64_t col) { return row == col ? 127 : 0; };
      expect_linear(device(), {.x = Array::of(F32, k, k, one_hot),
                               .parts = {kind.random(19, k)},
                               .rows_per_call = rows_per_call});
    }
  }

  void check_fusion(const WeightKind& kind) const {
    for (const int64_t m : kRegimes) {
      expect_linear(device(), {.x = activations(F32, m, kind.fit(200)),
                               .parts = {kind.random(37, 200, 1), kind.random(37, 200, 2)},
                               .norm = true,
                               .bias = true,
                               .swiglu = true,
                               .residual = Residual::InPlace,
                               .gate = true});
    }
  }

  void check_range(const WeightKind& kind) const {
    constexpr double kScales[] = {1e-5, 1e5, 0, 1};
    for (const auto& [m, rows_per_call] : {std::pair{4, 1}, {4, 0}, {36, 0}}) {
      const Array x = activations(F32, m, kind.fit(256));
      const auto scaled = [&](int64_t row, int64_t col) {
        return x.at(row, col) * kScales[row % 4];
      };
      expect_linear(device(), {.x = Array::of(F32, m, x.cols, scaled),
                               .parts = {kind.random(20, 256)},
                               .rows_per_call = rows_per_call});
    }
  }

  void check_embed(const WeightKind& kind) const {
    using Limits = std::numeric_limits<int32_t>;
    const Array ids = Array::indices({0, 69, 70, 33, -1, 33, 16, Limits::max(), 7, Limits::min()});
    const std::vector parts = {kind.random(41, 549, 1), kind.random(29, 549, 2)};
    // Weights are below 1, and decoding them takes a few f32 roundings at most.
    const auto tolerance = [](int64_t, int64_t) { return 0x1p-24; };
    for (int i = 0; i < 3; ++i) {
      SCOPED_TRACE(fmt::format("embed to {}", name_of(kFloatTypes[i])));
      const Array y = Array::poison(kFloatTypes[i], ids.cols, kind.fit(549));
      expect_matches_reference(device(), [&](Stage& stage) -> std::vector<Op> {
        return {Embed{stage.device().load(parts), stage.in(ids, kPlacings[i]),
                      stage.out(y, kPlacings[i], tolerance)}};
      });
    }
  }
};

TEST_P(EveryFormat, LinearAndEmbed) {
  const auto& kind = std::get<WeightKind>(GetParam());
  check_shapes(kind);
  check_one_hot(kind);
  check_fusion(kind);
  check_range(kind);
  check_embed(kind);
}

INSTANTIATE_TEST_SUITE_P(, EveryFormat,
                         testing::Combine(testing::ValuesIn(list_devices()),
                                          testing::ValuesIn(weight_kinds())),
                         [](const auto& each) {
                           return test_name(std::get<DeviceInfo>(each.param).name + "_" +
                                            std::get<WeightKind>(each.param).name);
                         });

PACKDOT_DEVICE_SUITE(LinearOp);

WeightKind plain(Format format) { return {.format = format}; }

TEST_P(LinearOp, AWeightAtItsZeroPointLeavesNoMoreThanRounding) {
  expect_linear(device(),
                {.x = activations(F32, 3, 1), .parts = {plain(Format::Q4_ZP).random(128, 1)}});
}

/// Integers up to 127, which every run of 16 reaches, so that no int8 grid moves them. Row 0 is all
/// 127: with the extreme weight rows it overflows any 16-bit sum.
Array integer_activations(int64_t rows, int64_t cols) {
  Random random(rows);
  return Array::of(F32, rows, cols, [&](int64_t row, int64_t col) {
    return row == 0 || col % 16 == 3 ? 127 : std::round(uniform(random, -127, 127));
  });
}

/// Integers from `low` to `high` times powers of two. Both ends appear in every run of 16, which
/// leads a quantiser to exactly that grid. Rows 0 and 1 hold nothing but an end.
PackedMatrix integer_weights(Format format, int low, int high, int step, int rows, int cols) {
  Random random(rows);
  std::vector<float> values;
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < cols; ++col) {
      int level = low + step * static_cast<int>(random() % ((high - low) / step + 1));
      if (row == 0 || (row > 1 && col % 16 == 0)) level = low;
      if (row == 1 || (row > 1 && col % 16 == 9)) level = high;
      const int per_block = format == Format::W8A8 ? 0 : col / 256;
      values.push_back(std::ldexp(static_cast<float>(level), per_block - row % 5));
    }
  }
  PackedMatrix packed = quantize(values, rows, cols, format);
  EXPECT_TRUE(dequantize(packed) == values) << format_info(format).name << " is not exact";
  return packed;
}

TEST_P(LinearOp, SmallIntegersAreExact) {
  using enum Format;
  constexpr std::tuple<Format, int, int, int> kGrids[] = {{Format::F32, -127, 127, 1},
                                                          {Format::F16, -127, 127, 1},
                                                          {Format::BF16, -127, 127, 1},
                                                          {Q4_0, -8, 7, 1},
                                                          {Q4_1, -3, 12, 1},
                                                          {Q5_0, -16, 15, 1},
                                                          {Q5_1, -20, 11, 1},
                                                          {Q8_0, -127, 127, 1},
                                                          {Q8_K, -127, 127, 1},
                                                          {MXFP4, -4, 4, 1},
                                                          {Q1_0, -1, 1, 2},
                                                          {TQ2_0, -1, 1, 1},
                                                          {Q2_0, -1, 1, 1},
                                                          {PQ2_0, -1, 1, 1},
                                                          {W8A8, -127, 127, 1}};
  for (const auto& [format, low, high, step] : kGrids) {
    const PackedMatrix weights = integer_weights(format, low, high, step, 35, 512);
    for (const auto& [m, rows_per_call] : {std::pair{3, 1}, {7, 0}, {70, 0}}) {
      expect_linear(device(), {.x = integer_activations(m, 512),
                               .parts = {weights},
                               .exact = true,
                               .rows_per_call = rows_per_call});
    }
  }
}

TEST_P(LinearOp, DecodesEveryE4m3Weight) {
  // A row has one code throughout, so that no large weight hides the error of a small one.
  std::vector<std::byte> bytes;
  for (int code = 0; code < 256; ++code) {
    if (code % 128 != 127) bytes.insert(bytes.end(), 256, static_cast<std::byte>(code));
  }
  const PackedMatrix weights = {Format::F8_E4M3, 254, 256, bytes};
  for (const int64_t m : {1, 70})
    expect_linear(device(), {.x = integer_activations(m, 256), .parts = {weights}});
}

TEST_P(LinearOp, W8a8RoundsEachRowWithTiesAwayFromZero) {
  for (const int64_t m : kRegimes) {
    Random random(m);
    const Array x = Array::of(F32, m, 600, [&](int64_t /*row*/, int64_t col) {
      return col == 599 ? 127 : std::round(uniform(random, -20, 20)) + 0.5;
    });
    expect_linear(device(),
                  {.x = x, .parts = {plain(Format::W8A8).random(35, 600)}, .exact = true});
  }
}

TEST_P(LinearOp, EachPrologueAndEpilogue) {
  const std::vector<LinearCase> fusions = {
      {.norm = true},
      {.bias = true},
      {.swiglu = true},
      {.residual = Residual::Apart},
      {.residual = Residual::InPlace},
      {.gate = true},
      {.residual = Residual::Apart, .gate = true},
      {.norm = true, .bias = true, .swiglu = true, .residual = Residual::Apart, .gate = true}};
  size_t turn = 0;  // walks through the types and placings without taking their product
  for (const Format format : {Format::Q4_K, Format::Q8_0, Format::F16, Format::W8A8}) {
    for (const int64_t m : kRegimes) {
      for (LinearCase test : fusions) {
        ++turn;
        test.x = activations(kFloatTypes[turn % 3], m, 256);
        test.parts = {plain(format).random(130, 256)};
        test.output = kFloatTypes[turn / 3 % 3];
        test.vectors = kFloatTypes[turn / 2 % 3];
        test.placing = kPlacings[turn / 5 % 3];
        expect_linear(device(), test);
      }
    }
  }
}

TEST_P(LinearOp, NormTakesAnyRange) {
  constexpr double kScales[] = {1e-5, 1e5, 0, 1e-2};
  for (const Format format : {Format::Q4_0, Format::F16, Format::W8A8}) {
    for (const int64_t m : {4, 40}) {
      const Array x = activations(F32, m, 4160);
      const auto scaled = [&](int64_t row, int64_t col) {
        return x.at(row, col) * kScales[row % 4];
      };
      expect_linear(device(), {.x = Array::of(F32, m, x.cols, scaled),
                               .parts = {plain(format).random(17, x.cols)},
                               .norm = true});
    }
  }
}

// Each sum is far from 65504, where rounding alone could decide.
TEST_P(LinearOp, F16OutputsOverflow) {
  const std::vector<float> halves(size_t{65} * 256, 0.5F);
  for (const Format format : {Format::Q4_0, Format::BF16}) {
    for (const int64_t m : kRegimes) {
      Random random(m);
      for (const double most : {6e2, 1e6, -1e6}) {
        expect_linear(device(), {.x = Array::random(random, F32, m, 256, std::min(most, 0.0),
                                                    std::max(most, 0.0)),
                                 .parts = {quantize(halves, 65, 256, format)},
                                 .output = F16});
      }
    }
  }
}

TEST_P(LinearOp, StacksOfMixedFormats) {
  using enum Format;
  const WeightKind scaled = {.format = NVFP4, .multiplier = 3};
  const std::vector<std::vector<PackedMatrix>> stacks = {
      {plain(Q4_K).random(128, 512), plain(Q4_K).random(32, 512, 2), plain(Q6_K).random(32, 512)},
      {plain(Q5_0).random(7, 512), plain(Format::F16).random(66, 512), plain(W8A8).random(1, 512),
       plain(Format::BF16).random(9, 512), plain(Q1_0).random(30, 512)},
      {plain(NVFP4).random(13, 512), scaled.random(21, 512), plain(NVFP4).random(5, 512, 2)},
      {plain(Q2_0).random(10, 512), plain(TQ1_0).random(11, 512), plain(TQ2_0).random(12, 512)}};
  for (const auto& parts : stacks) {
    for (const int64_t m : kRegimes) {
      expect_linear(
          device(),
          {.x = activations(DType::F32, m, 512), .parts = parts, .norm = true, .bias = true});
      expect_linear(device(), {.x = activations(DType::BF16, m, 512),
                               .parts = parts,
                               .output = DType::F16,
                               .residual = Residual::InPlace,
                               .gate = true});
    }
  }
}

TEST_P(LinearOp, SizesOfRealModels) {
  struct Shape {
    Format format;
    int64_t m, n, k;
    bool swiglu;
  };
  constexpr Shape kShapes[] = {
      {Format::Q4_K, 1, 8200, 512, true},    {Format::Q4_K, 300, 1030, 512, true},
      {Format::Q6_K, 1, 130, 14336, false},  {Format::Q6_K, 129, 130, 4352, false},
      {Format::Q1_0, 16, 1030, 4096, false}, {Format::Q5_0, 512, 192, 576, false},
      {Format::Q8_0, 8, 65, 28672, false},   {Format::BF16, 129, 1030, 576, true}};
  for (const auto& [format, m, n, k, swiglu] : kShapes) {
    expect_linear(device(), {.x = activations(F32, m, k),
                             .parts = {plain(format).random(n, k)},
                             .norm = swiglu,
                             .swiglu = swiglu,
                             .residual = swiglu ? Residual::None : Residual::InPlace});
  }
}

TEST_P(LinearOp, TinyDenseShapes) {
  for (const Format format : {Format::F32, Format::F16, Format::BF16, Format::W8A8}) {
    for (const int64_t k : {1, 7}) {
      for (const int64_t m : kRegimes) {
        expect_linear(device(),
                      {.x = activations(F32, m, k), .parts = {plain(format).random(3, k)}});
      }
    }
  }
}

TEST_P(LinearOp, AnyThreadCount) {
  for (const int threads : {1, 3}) {
    const Device other = Device::open(GetParam().name, {.threads = threads});
    for (const int64_t m : kRegimes) {
      expect_linear(other, {.x = activations(F32, m, 512),
                            .parts = {plain(Format::Q4_K).random(262, 512)},
                            .norm = true,
                            .swiglu = true});
    }
  }
}

TEST_P(LinearOp, OneTokenOfAnyLengthWithItsNorm) {
  for (const auto& [format, cols] :
       {std::pair(Format::Q4_0, 32), {Format::Q8_0, 1056}, {Format::Q6_K, 4352}}) {
    expect_linear(device(), {.x = activations(DType::F32, 1, cols),
                             .parts = {random_matrix(format, 38, cols, 1)},
                             .norm = true,
                             .bias = true,
                             .swiglu = cols > 32});
  }
}

}  // namespace
}  // namespace packdot
