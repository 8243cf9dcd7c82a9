#include <gtest/gtest.h>

#include <limits>
#include <numeric>

#include "ops/row_shapes.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;

constexpr int32_t kLargest = std::numeric_limits<int32_t>::max();

PACKDOT_DEVICE_SUITE(CausalConvolutionOp);

struct CausalCase {
  std::vector<int32_t> tokens;  ///< of each sequence
  int channels = 40;
  int taps = 4;
  int dilation = 3;
  int padding = 0;
  /// Of each sequence. By default each has the slot of its own number as both.
  std::vector<int32_t> sources, targets;
  std::vector<int32_t> snapshots, snapshot_tokens;
  DType in = F32;
  DType out = F32;
  Placing placing = Packed;
  bool in_place = false;
};

CausalConvolution stage_case(Stage& stage, CausalCase test) {
  if (test.sources.empty()) {
    test.sources.resize(test.tokens.size());
    std::iota(test.sources.begin(), test.sources.end(), 0);
    test.targets = test.sources;
  }
  std::vector<int32_t> starts = {0};
  for (const int32_t count : test.tokens) starts.push_back(starts.back() + count);
  const int rows = starts.back() + test.padding;
  Random random(rows);
  const auto values = [&](DType type, int64_t count, int64_t cols) {
    return Array::random(random, type, count, cols);
  };
  const auto indices = [&](const std::vector<int32_t>& all) {
    return stage.in(Array::indices(all));
  };
  // No term of a sum is beyond ±1. The states are copies, and so exact.
  const auto tolerance = [taps = test.taps](int64_t, int64_t) { return taps * kF32Work; };
  const Array residual = values(test.out, rows, test.channels);
  const Tensor y =
      stage.out(test.in_place ? residual : Array::poison(test.out, rows, test.channels),
                test.placing, tolerance);
  const int history = (test.taps - 1) * test.dilation;
  return {
      .x = stage.in(values(test.in, rows, test.channels), test.placing),
      .taps = stage.in(values(F32, test.taps, test.channels), test.placing),
      .dilation = test.dilation,
      .residual = test.in_place ? y : stage.in(residual, test.placing),
      .y = y,
      .query_starts = indices(starts),
      .states = stage.out(
          values(F32, 2 * std::ssize(test.tokens), int64_t{history} * test.channels), test.placing),
      .sources = indices(test.sources),
      .targets = indices(test.targets),
      .snapshots = indices(test.snapshots),
      .snapshot_tokens = indices(test.snapshot_tokens)};
}

void expect_case(const Device& device, const CausalCase& test) {
  SCOPED_TRACE(fmt::format("{} sequences, {} channels, {} taps at a dilation of {}",
                           test.tokens.size(), test.channels, test.taps, test.dilation));
  const auto build = [&](Stage& stage) -> std::vector<Op> { return {stage_case(stage, test)}; };
  expect_matches_reference(device, build, kNotOnWebGpu);
}

/// Sequences are shorter than the history, as long, and longer.
TEST_P(CausalConvolutionOp, StepsAndPrompts) {
  const std::vector<CausalCase> cases = {{.channels = 1030, .in_place = true},
                                         {.channels = 7,
                                          .taps = 2,
                                          .dilation = 1,
                                          .padding = 3,
                                          .in = F16,
                                          .out = BF16,
                                          .placing = Misaligned},
                                         {.channels = 64,
                                          .taps = 5,
                                          .dilation = 2,
                                          .padding = 1,
                                          .in = BF16,
                                          .placing = Strided,
                                          .in_place = true},
                                         {.channels = 1, .taps = 3, .dilation = 512}};
  for (CausalCase test : cases) {
    for (const auto& tokens : {std::vector{1}, {1, 40, 0, 2, 8, 9, 10}}) {
      test.tokens = tokens;
      expect_case(device(), test);
    }
  }
}

TEST_P(CausalConvolutionOp, SlotsAndSnapshots) {
  // Two sequences fork from slot 0, two are new, and some snapshots and targets are none.
  expect_case(device(), {.tokens = {30, 4, 1, 5, 13, 20, 8, 6},
                         .sources = {0, 0, 1, -1, kLargest, 2, 3, 16},
                         .targets = {4, 5, 1, 6, -1, 2, 3, 16},
                         .snapshots = {7, 8, 9, 10, 11, 12, 13, 14},
                         .snapshot_tokens = {15, 2, 1, 3, 13, 21, 5, 0}});
}

TEST_P(CausalConvolutionOp, OnlyPadding) {
  expect_case(device(), {.tokens = {0, 0}, .padding = 3});
}

TEST_P(CausalConvolutionOp, NoRowsLeaveTheStatesAlone) {
  expect_matches_reference(device(), [&](Stage& stage) -> std::vector<Op> {
    return {stage_case(stage, {.tokens = {0}, .sources = {0}, .targets = {1}, .placing = Strided})};
  });
}

/// The results are unspecified, so only guards and inputs are checked.
TEST_P(CausalConvolutionOp, WildIndicesStayInBounds) {
  if (!kNotOnWebGpu.of(device()).empty()) GTEST_SKIP() << "the other cases expect its refusal";
  for (const auto& starts :
       {std::vector{7, kLargest, -5, 21}, {-5, 2, 1, 3}, {kLargest, -kLargest - 1, kLargest, 0}}) {
    Stage stage(device());
    const CausalConvolution op = stage_case(stage, {.tokens = {10, 10, 1}});
    stage.write(op.query_starts, Array::indices(starts));
    device().run(op);
    stage.expect_like(stage);
  }
}

}  // namespace
}  // namespace packdot
