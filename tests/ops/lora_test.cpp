#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "ops/linear_case.h"
#include "ops/row_shapes.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;

PACKDOT_DEVICE_SUITE(LoraOp);

struct LoraCase {
  int64_t tokens;
  int64_t k;
  std::vector<int64_t> parts;
  int64_t rank = 16;
  int adapters = 1;
  bool norm = false;
  bool swiglu = false;
  bool residual = false;
  DType in = F32;
  DType out = F32;
  Placing placing = Packed;
  DType factors = BF16;
  Activation activation = Activation::Silu;
};

/// Some rows have no adapter, in either of the ways to say so.
std::vector<int32_t> random_adapters(Random& random, const LoraCase& test) {
  std::vector<int32_t> adapters(test.tokens);
  for (size_t m = 1; m < adapters.size(); ++m)
    adapters[m] = static_cast<int32_t>(random() % (test.adapters + 2)) - 1;
  adapters.front() = test.adapters - 1;
  return adapters;
}

void expect_lora(const Device& device, const LoraCase& test) {
  const int64_t n = std::reduce(test.parts.begin(), test.parts.end());
  SCOPED_TRACE(fmt::format("{} tokens, {} x {}, {} adapters of rank {}", test.tokens, n, test.k,
                           test.adapters, test.rank));
  Random random(test.tokens + n);
  const int64_t outputs = test.swiglu ? n / 2 : n;
  // Both products then give values of about 0.3.
  const auto factor = [&](int64_t rows, int64_t cols) {
    const double most = std::sqrt(1.5 / static_cast<double>(cols));
    return Array::random(random, test.factors, test.adapters * rows, cols, -most, most);
  };
  const Array a = factor(std::ssize(test.parts) * test.rank, test.k), b = factor(n, test.rank);
  const double size = test.norm && test.in != F16 ? 1e4 : 1;
  const Array x = Array::random(random, test.in, test.tokens, test.k, -size, size);
  const Array norm = test.norm ? Array::random(random, F32, 1, test.k, 0.2, 1) : Array{};
  const Array product = Array::random(random, test.out, test.tokens, n);
  const Array before = test.residual ? Array::random(random, test.out, test.tokens, outputs)
                                     : Array::poison(test.out, test.tokens, outputs);
  const Array adapters = Array::indices(random_adapters(random, test));
  // The inputs and the first product are rounded. With SwiGLU, each error meets a factor below 2.
  const double noise = Precision::of(device).half_operands ? rounding_noise(BF16) : 0;
  const auto tolerance = [&](int64_t m, int64_t) {
    const bool adapted = adapters.at(0, m) >= 0 && adapters.at(0, m) < test.adapters;
    return (test.swiglu ? 3 : 1) * (8 * kF32Work + (adapted ? kSigmas * noise * 0.5 : 0));
  };
  const auto build = [&](Stage& stage) -> std::vector<Op> {
    const Tensor y = stage.out(before, test.placing, tolerance);
    return {AddLora{.x = stage.in(x, test.placing == Packed ? Packed : Strided),
                    .product = stage.in(product, test.placing),
                    .adapters = stage.in(adapters),
                    .a = stage.in(a),
                    .b = stage.in(b),
                    .y = y,
                    .parts = test.parts,
                    .norm = {stage.in(norm)},
                    .swiglu = test.swiglu,
                    .activation = test.activation,
                    .residual = test.residual ? y : Tensor()}};
  };
  expect_matches_reference(device, build, {test.factors == BF16 ? "" : "only in bf16"});
}

TEST_P(LoraOp, TheProductsOfALayer) {
  for (const int64_t tokens : {1, 70}) {
    const int adapters = tokens == 1 ? 1 : 8;
    const LoraCase cases[] = {
        {tokens, 4096, {512, 128, 128}, 16, adapters, true},
        {tokens, 576, {2304}, 16, adapters, false, false, true, BF16},
        {tokens, 1024, {1536, 1536}, 16, adapters, true, true, false, F32, BF16},
        {tokens, 12288, {64}, 16, adapters, false, false, true, BF16}};
    for (const LoraCase& test : cases) expect_lora(device(), test);
  }
}

TEST_P(LoraOp, ShapesTypesAndPlaces) {
  const LoraCase cases[] = {
      {3, 8, {1}, 16, 2, true, false, true, F16, F16, Misaligned},
      {9, 72, {37, 3, 2, 20, 1, 1, 5, 9}, 32, 3, true, false, false, BF16, F32, Misaligned},
      {17,
       264,
       {21, 21},
       48,
       1,
       false,
       true,
       true,
       F32,
       BF16,
       Misaligned,
       BF16,
       Activation::GeluTanh},
      {64, 40, {36}, 16, 100, false, false, false, F32, F16, Strided},
      {2,
       136,
       {12, 20, 12},
       256,
       2,
       true,
       true,
       false,
       F16,
       F32,
       Strided,
       BF16,
       Activation::Clamped},
      {300, 64, {100, 28}, 16, 2, true, false, true, F32, F32, Packed, F32},
      {11, 1032, {20, 24, 4}, 64, 2, true, true, false, BF16, BF16},
      {1500, 32, {40}, 16, 3, true},
      {5, 24, {7}, 16, 1, false, false, false, F32, F32, Strided, F16}};
  for (const LoraCase& test : cases) expect_lora(device(), test);
}

/// A device may start on the adapter while the Linear still runs.
TEST_P(LoraOp, FollowsItsLinear) {
  constexpr int64_t kWidth = 4096, kRank = 16;
  const std::vector<int64_t> rows = {5120, 256};
  const std::vector<PackedMatrix> parts = {
      WeightKind{.format = Format::Q4_K}.random(rows[0], kWidth),
      WeightKind{.format = Format::Q6_K}.random(rows[1], kWidth)};
  const Matrix weights = device().load(parts);
  Random random(1);
  for (const int64_t tokens : {1, 20}) {
    Stage stage(device());
    const auto output = [&](int64_t cols) { return stage.out(Array::poison(F32, tokens, cols)); };
    const Tensor x = output(kWidth), product = output(weights.rows());
    const std::vector<Op> ops = {
        WeightedSum{stage.in(Array::random(random, F32, tokens, kWidth)), x},
        Linear{x, weights, product},
        AddLora{x, product, stage.in(Array::indices(std::vector<int32_t>(tokens))),
                stage.in(Array::random(random, BF16, 2 * kRank, kWidth)),
                stage.in(Array::random(random, BF16, weights.rows(), kRank)),
                output(weights.rows()), rows}};
    for (const Op& op : ops) {
      device().run(op);
      device().synchronize();
    }
    const std::vector<std::string> apart = stage.snapshot();
    stage.reset();
    device().record(ops).run();
    EXPECT_TRUE(stage.snapshot() == apart) << tokens << " tokens";
  }
}

}  // namespace
}  // namespace packdot
