// The reference stands for a GPU, since only the back end of a matrix tells where its op runs.
#include "runtime/offload.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "runtime/transfer.h"

namespace packdot {
namespace {

constexpr int64_t kRows = 3, kInputs = 32;

class Offloading : public testing::Test {
 protected:
  using Build = std::function<std::vector<Op>(const Device& holder)>;

  static std::vector<float> waves(int64_t count, float phase) {
    std::vector<float> values(count);
    for (int64_t i = 0; i < count; ++i)
      values[i] = std::sin(phase + static_cast<float>(i * i % 97));
    return values;
  }
  /// Gets other values before each run.
  Tensor variable(int64_t rows, int64_t cols) {
    return variables_.emplace_back(device_.allocate(DType::F32, rows, cols));
  }
  template <class T>
  Tensor constant(const std::vector<T>& values, int64_t rows = 1) {
    return constants_.emplace_back(to_device(device_, values, rows));
  }
  static Matrix matrix(const Device& holder, int64_t rows, int experts = 0) {
    return holder.load({{random_matrix(Format::F32, rows, kInputs, rows)}}, {.experts = experts});
  }

  /// Compares every element of every variable, twice over.
  void expect_as_on_the_device(const Build& build) {
    const Program whole = device_.record(build(device_));
    const Program staged = offload_.record(build(host_), {});
    for (const float phase : {0.0F, 1.0F}) {
      const std::vector<float> expected = after(whole, phase);
      EXPECT_THAT(after(staged, phase), testing::Pointwise(testing::FloatNear(1e-4F), expected));
    }
  }

  Device device_ = Device::open("reference");
  Device host_ = Device::open("cpu");
  Offload offload_{device_, host_};

 private:
  std::vector<float> after(const Program& program, float phase) const {
    for (const Tensor& each : variables_) {
      const std::vector<float> values = waves(each.rows * each.cols, phase += 2);
      device_.upload(each, std::as_bytes(std::span(values)));
    }
    program.run();
    std::vector<float> all;
    for (const Tensor& each : variables_)
      std::ranges::copy(to_host(device_, each), std::back_inserter(all));
    return all;
  }

  std::vector<Buffer> variables_;
  std::vector<Buffer> constants_;
};

TEST_F(Offloading, TheTwoTakeTurnsAtAResidualStream) {
  const Tensor x = variable(kRows, kInputs), hidden = variable(kRows, kInputs);
  const Tensor ids = constant(std::vector{4, -1, 9}), norm = constant(waves(kInputs, 5));
  const Tensor bias = constant(waves(2 * kInputs, 6));
  expect_as_on_the_device([&](const Device& holder) -> std::vector<Op> {
    return {Embed{matrix(holder, 10), ids, x},
            WeightedSum{x, x, 3, hidden},
            Linear{x, matrix(holder, 2 * kInputs), hidden, {norm}, bias, true},
            Linear{.x = hidden, .weights = matrix(holder, kInputs), .y = x, .residual = x},
            Linear{x, matrix(device_, kInputs), hidden},
            Linear{.x = hidden, .weights = matrix(holder, kInputs), .y = x, .residual = x}};
  });
}

TEST_F(Offloading, ColumnsBesideAnOutputKeepTheirValues) {
  const Tensor x = variable(2 * kRows, 2 * kInputs), y = variable(kRows, 3 * kInputs);
  expect_as_on_the_device([&](const Device& holder) -> std::vector<Op> {
    const Tensor input = x.slice_rows(kRows, kRows).slice_cols(kInputs, kInputs);
    return {Linear{input, matrix(holder, kInputs), y.slice_cols(2 * kInputs, kInputs)},
            Linear{input, matrix(holder, 8), y.slice_cols(0, 8)}};
  });
}

TEST_F(Offloading, AProgramOutlivesTheGrowthOfItsMirrors) {
  const Tensor x = variable(100, kInputs), y = variable(100, kInputs);
  const auto first_rows = [&](int64_t rows, const Device& holder) -> std::vector<Op> {
    return {Linear{x.slice_rows(0, rows), matrix(holder, kInputs), y.slice_rows(0, rows)}};
  };
  const Program few = offload_.record(first_rows(1, host_), {});
  expect_as_on_the_device([&](const Device& holder) { return first_rows(100, holder); });
  const std::vector<float> expected = to_host(device_, y), zeros(100 * kInputs);
  device_.upload(y, std::as_bytes(std::span(zeros)));
  few.run();
  EXPECT_THAT(to_host(device_, y.slice_rows(0, 1)),
              testing::Pointwise(testing::FloatNear(1e-4F), std::span(expected).first(kInputs)));
}

TEST_F(Offloading, TheDeviceRoutesForTheHostsExperts) {
  constexpr int kExperts = 4;
  const Tensor x = variable(kRows, kInputs);
  const Route route = {x, constant(waves(kExperts * kInputs, 1), kExperts),
                       constant(std::vector<int32_t>(2 * kRows), kRows), variable(kRows, 2)};
  const Tensor bias = constant(waves(kExperts * kInputs, 2), kExperts);
  const auto build = [&](const Device& holder) -> std::vector<Op> {
    return {Experts{.x = x,
                    .gate_up = matrix(holder, 2 * kInputs * kExperts, kExperts),
                    .down = matrix(holder, kInputs * kExperts, kExperts),
                    .experts = route.experts,
                    .shares = route.shares,
                    .y = x,
                    .residual = x,
                    .route = route,
                    .down_bias = bias}};
  };
  expect_as_on_the_device(build);
  const std::vector<Op> own = offload_.device_ops(build(host_));
  ASSERT_EQ(own.size(), 1);
  EXPECT_TRUE(std::holds_alternative<Route>(own[0]));
}

}  // namespace
}  // namespace packdot
