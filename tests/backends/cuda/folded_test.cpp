// The product on the integer tensor cores: what it computes, and when it is chosen.
#include <numeric>

#include "backends/cuda/cuda_test.h"
#include "backends/cuda/fold.h"
#include "backends/cuda/kernels/linear.h"
#include "core/check.h"

namespace packdot::cuda {
namespace {

bool folds(const Device& device, const LinearCase& test) {
  return describe(device, test).find("folded_") != std::string::npos;
}

class Folding : public OnCudaHopper {
 protected:
  static void expect_folded(LinearCase test, int pieces = 2) {
    const Device forced = open_with_shape(fmt::format("17/{}", pieces), "cuda:0:int8");
    if (test.activations == Activations::Fastest) test.activations = Activations::Int8Allowed;
    test.folded = true;
    ASSERT_TRUE(folds(forced, test));
    expect_linear(forced, test);
  }
};

TEST_F(Folding, EveryFormat) {
  for (const WeightKind& kind : weight_kinds()) {
    const SchemeId id = layout_of(kind.random(1, 1)).scheme;
    if (!can_fold(id)) continue;
    // Two blocks each way, the second ragged, and enough columns to go round the rings.
    const int64_t cols = kind.fit(1152);
    LinearCase test = {.x = activations(DType::BF16, 259, cols),
                       .parts = {kind.random(136, cols)},
                       .bias = true,
                       .residual = Residual::InPlace};
    expect_folded(test);
    test.activations = Activations::Int8Rows;
    if (scheme_of(id).offers_activations()) expect_folded(test);
  }
}

class ByteShapes : public OnCuda, public testing::WithParamInterface<size_t> {};

TEST_P(ByteShapes, EveryFormat) {
  const BlockShape& shape = kByteShapes[GetParam()];
  const Device forced = open_with_shape(fmt::format("17/{}", GetParam() + 1), portable() + ":int8");
  for (const WeightKind& kind : weight_kinds()) {
    const SchemeId id = layout_of(kind.random(1, 1)).scheme;
    if (!can_fold(id) && id != SchemeId::W8A8) continue;
    // Two blocks each way, the second ragged, and enough columns to go round the ring.
    const int64_t cols = can_fold(id) ? kind.fit(1408) : 1403;
    LinearCase test = {.x = activations(DType::BF16, shape.tokens + 3, cols),
                       .parts = {kind.random(shape.rows() + 7, cols)},
                       .bias = true,
                       .residual = Residual::InPlace,
                       .activations = Activations::Int8Allowed,
                       .folded = can_fold(id)};
    ASSERT_NE(describe(forced, test).find("_matmul"), std::string::npos);
    expect_linear(forced, test);
    test.parts = {kind.random(48, cols)};
    test.residual = Residual::None;
    test.swiglu = test.norm = true;
    if (scheme_of(id).offers_activations()) test.activations = Activations::Int8Rows;
    expect_linear(forced, test);
  }
}

INSTANTIATE_TEST_SUITE_P(cuda, ByteShapes, testing::Range<size_t>(0, kByteShapes.size()));

TEST_F(Folding, EveryWayInAndOut) {
  const WeightKind q4 = {.format = Format::Q4_K};
  const WeightKind q6 = {.format = Format::Q6_K};
  for (const int pieces : {1, 2}) {
    int tokens = 17;
    for (LinearCase test :
         std::vector<LinearCase>{{.output = DType::BF16, .norm = true, .swiglu = true},
                                 {.output = DType::F16, .placing = Placing::Strided, .gate = true},
                                 {.modulation = true, .rotation = 256},
                                 {.parts = {q6.random(48, 512)}, .norm = true}}) {
      test.x = activations(DType::F32, tokens += 111, 512);
      test.parts.push_back(q4.random(160, 512));
      expect_folded(test, pieces);
    }
  }
  expect_folded({.x = activations(DType::BF16, 33, 12544), .parts = {q4.random(16, 12544)}});
}

TEST_F(Folding, MoreJobsThanMultiprocessors) {
  const WeightKind kind = {.format = Format::Q1_0};
  // With an even number of blocks of rows they go in pairs.
  for (const auto& [blocks, tokens] : {std::pair(30, 1290), {29, 1030}, {30, 1180}}) {
    expect_folded({.x = activations(DType::BF16, tokens, 384),
                   .parts = {kind.random(int64_t{blocks} * 128, 384)},
                   .output = DType::BF16});
  }
}

TEST_F(Folding, OutliersHarmItNoMoreThanTheCpu) {
  constexpr int64_t kRows = 256;
  constexpr int64_t kCols = 4096;
  for (const auto& each :
       {std::pair(Format::Q4_K, 200), {Format::Q6_K, 200}, {Format::Q1_0, 1}, {Format::Q2_0, 4}}) {
    const Format format = each.first;
    const int tokens = each.second;
    const PackedMatrix weights =
        quantize(dequantize(random_matrix(Format::F32, kRows, kCols, 1)), kRows, kCols, format);
    Array x = activations(DType::F32, tokens, kCols);
    for (int64_t i = 5; i < std::ssize(x.values); i += 512) x.values[i] *= 1000;
    const auto product = [&](const Device& on) {
      Stage stage(on);
      const Tensor y = stage.out(Array::poison(DType::F32, tokens, kRows));
      on.run(Linear{.x = stage.in(x),
                    .weights = on.load(weights),
                    .y = y,
                    .activations = Activations::Int8Allowed});
      return stage.read(y).values;
    };
    const std::vector<double> exact = product(reference_device());
    const auto error = [&](const Device& on) {
      const std::vector<double> found = product(on);
      return std::sqrt(std::transform_reduce(found.begin(), found.end(), exact.begin(), 0.0,
                                             std::plus(),
                                             [](double a, double b) { return (a - b) * (a - b); }));
    };
    EXPECT_LT(error(open_with_shape(tokens > 4 ? "17" : "8")), error(Device::open("cpu")))
        << format_info(format).name;
  }
}

TEST_F(Folding, IsTheDefaultOnlyWhereItRoundsLessThanTheCpu) {
  const auto prompt = [](Format format, Activations activations = Activations::Int8Allowed) {
    return LinearCase{.x = Array::poison(DType::F32, 1024, 2048),
                      .parts = {random_matrix(format, 4096, 2048, 1)},
                      .activations = activations};
  };
  EXPECT_TRUE(folds(device(), prompt(Format::Q4_K)));
  EXPECT_FALSE(folds(device(), prompt(Format::Q1_0)));
  EXPECT_FALSE(folds(device(), prompt(Format::Q4_K, Activations::Fastest)));
  EXPECT_FALSE(folds(device(), prompt(Format::Q4_0)));
  EXPECT_TRUE(folds(Device::open(portable()), prompt(Format::Q4_K)));
  EXPECT_FALSE(folds(Device::open(portable()), prompt(Format::Q1_0)));
  EXPECT_TRUE(folds(Device::open("cuda:0:int8"), prompt(Format::Q1_0)));
  EXPECT_FALSE(folds(Device::open("cuda:0:bf16"), prompt(Format::Q4_K)));
}

TEST_F(Folding, LeavesWeightsWithOutliersAlone) {
  std::vector<float> weights = dequantize(random_matrix(Format::F32, 32, 1024, 1));
  for (size_t i = 7; i < weights.size(); i += 1024) weights[i] *= 1000;
  const LinearCase test = {.x = activations(DType::F32, 200, 1024),
                           .parts = {quantize(weights, 32, 1024, Format::Q4_K)},
                           .activations = Activations::Int8Allowed};
  const Device forced = open_with_shape("17");
  EXPECT_FALSE(folds(forced, test));
  expect_linear(forced, test);
}

}  // namespace
}  // namespace packdot::cuda
