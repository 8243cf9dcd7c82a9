#include <gtest/gtest.h>

#include "core/check.h"
#include "ops/linear_case.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;

PACKDOT_DEVICE_SUITE(HeadLinearOp);

struct HeadCase {
  int64_t tokens;
  int heads;
  int64_t n, k;
  DType in = F32;
  DType out = F32;
  Placing placing = Packed;
};

void expect_heads(const Device& device, const WeightKind& kind, const HeadCase& test) {
  SCOPED_TRACE(fmt::format("{}, {} tokens, {} heads of {} x {}", format_info(kind.format).name,
                           test.tokens, test.heads, test.n, test.k));
  const Array x = activations(test.in, test.tokens * test.heads, kind.fit(test.k));
  std::vector<PackedMatrix> parts;
  std::vector<Array> bounds;
  for (int head = 0; head < test.heads; ++head) {
    parts.push_back(kind.random(test.n, test.k, head));
    const Array own = Array::of(test.in, test.tokens, x.cols, [&](int64_t m, int64_t k) {
      return x.at(m * test.heads + head, k);
    });
    bounds.push_back(linear_bounds({.x = own, .parts = {parts.back()}}, Precision::of(device)));
  }
  const auto bound = [&](int64_t i, int64_t n) {
    return bounds[i % test.heads].at(i / test.heads, n);
  };
  const auto build = [&](Stage& stage) -> std::vector<Op> {
    return {HeadLinear{stage.in(x, test.placing),
                       stage.device().load(parts, {.experts = test.heads}),
                       stage.out(Array::poison(test.out, x.rows, test.n), test.placing, bound)}};
  };
  expect_matches_reference(device, build, kNotOnWebGpu);
}

TEST_P(HeadLinearOp, EveryFormat) {
  for (const WeightKind& kind : weight_kinds()) {
    SCOPED_TRACE(kind.name);
    expect_heads(device(), kind, {3, 3, 21, 192});
  }
}

TEST_P(HeadLinearOp, ShapesTypesAndPlaces) {
  // The first two take a query into a latent and a result out of it. The last goes in bands.
  const HeadCase cases[] = {{1, 4, 512, 192, F32, F32, Strided},
                            {9, 3, 256, 512, BF16, BF16, Strided},
                            {2, 20, 16, 64, F32, BF16},
                            {17, 1, 1, 7, F16, F32, Misaligned},
                            {8, 5, 131, 77, F32, F16, Misaligned},
                            {530, 2, 9, 32}};
  for (const Format format : {Format::Q8_0, Format::Q4_K, Format::BF16, Format::F16, Format::F32}) {
    for (const HeadCase& test : cases) expect_heads(device(), {.format = format}, test);
  }
}

}  // namespace
}  // namespace packdot
