// What f16 cannot hold must reach the result as NaN, and never as a plausible number.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cmath>

#include "ops/linear_case.h"
#include "ops/page_formats.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;

PACKDOT_DEVICE_SUITE(NonFinite);

struct Outlier {
  double value;
  bool in_keys;
  std::string format;  ///< empty for the f16 pages
  int queries;
  int size;
};

/// Two heads attend to three pages, and the first head has the outlier in the middle one.
void expect_only_first_head_is_nan(const Device& device, const Outlier& test) {
  SCOPED_TRACE(fmt::format("{} in {} of '{}', {} queries of {}", test.value,
                           test.in_keys ? "keys" : "values", test.format, test.queries, test.size));
  constexpr int kPages = 3, kTokens = kPages * 64, kHeads = 2;
  Random random(1);
  Stage stage(device);
  const auto rows = [&](bool keys) {
    Array array = Array::random(random, F32, kTokens, kHeads * test.size);
    if (keys == test.in_keys) array.at(70, 3) = test.value;
    return stage.in(array);
  };
  const auto counting = [&](int count) {
    return stage.in(Array::of(I32, 1, count, [](int64_t, int64_t i) { return i; }));
  };
  const auto pool = [&] { return stage.out(Array::poison(F16, kTokens * kHeads, test.size)); };
  // Positive queries give a negative key the score that a softmax drops.
  Attention op = {
      .q = stage.in(Array::random(random, F32, test.queries, kHeads * test.size, 0.1, 1)),
      .cache = {pool(), pool(), kHeads},
      .page_table = counting(kPages),
      .query_starts = stage.in(Array::indices({0, test.queries})),
      .lengths = stage.in(Array::indices({kTokens})),
      .y = stage.out(Array::poison(F32, test.queries, kHeads * test.size))};
  device.run(KvAppend{rows(true), rows(false), counting(kTokens), op.cache});
  if (!test.format.empty()) {
    const PageFormat format = parse_page_format(test.format);
    const PageFormat values = holds_values(format) ? format : parse_page_format("affine4");
    const auto pages = [&](const PageFormat& of) {
      return stage.out(Array::poison(U8, kPages * kHeads, page_bytes({of, 64, test.size})));
    };
    op.packed = {pages(format), pages(values), format, values};
    op.packed_table = op.page_table;
    device.run(KvCompress{op.cache, op.packed, op.page_table, op.page_table});
    op.page_table = stage.in(Array::indices({-1, -1, -1}));
  }
  device.run(op);
  const Array y = stage.read(op.y);
  for (int m = 0; m < test.queries; ++m) {
    ASSERT_FALSE(std::isfinite(y.at(m, 3))) << "query " << m;
    ASSERT_TRUE(std::isfinite(y.at(m, test.size + 3))) << "query " << m;
  }
}

TEST_P(NonFinite, AKeyOrValueBeyondF16ReachesItsQueries) {
  for (const double value : {7e4, -7e4, -1e30, double{-INFINITY}, double{NAN}}) {
    for (const bool in_keys : {true, false}) {
      for (const int queries : {1, 5, 100}) {
        for (const int size : {40, 64, 128})
          expect_only_first_head_is_nan(device(), {value, in_keys, "", queries, size});
      }
    }
  }
}

TEST_P(NonFinite, NoCompressedFormatHidesIt) {
  std::vector<std::string> formats = kValueFormats;
  formats.insert(formats.end(), kKeyOnlyFormats.begin(), kKeyOnlyFormats.end());
  for (const std::string& format : formats) {
    for (const bool in_keys : {true, false}) {
      for (const int queries : {1, 100})
        expect_only_first_head_is_nan(device(), {-7e4, in_keys, format, queries, 128});
    }
  }
}

// Activations that are rounded to integers have no NaN of their own.
TEST_P(NonFinite, ItReachesAProduct) {
  for (const Format format :
       {Format::Q4_K, Format::Q8_0, Format::Q1_0, Format::W8A8, Format::F16}) {
    const Matrix weights = device().load(random_matrix(format, 64, 512, 1));
    for (const int tokens : {1, 70}) {
      for (const double value : {double{NAN}, double{INFINITY}}) {
        Random random(1);
        Stage stage(device());
        Array x = Array::random(random, F32, tokens, 512);
        x.at(0, 300) = value;
        const Linear op = {
            .x = stage.in(x), .weights = weights, .y = stage.out(Array::poison(F32, tokens, 64))};
        device().run(op);
        const Array y = stage.read(op.y);
        for (int m = 0; m < tokens; ++m) {
          EXPECT_EQ(std::isfinite(y.at(m, 9)), m > 0)
              << value << " by " << format_info(format).name << ", token " << m << " of " << tokens;
        }
      }
    }
  }
}

TEST_P(NonFinite, F16Overflows) {
  Stage stage(device());
  const double values[] = {65519, 65520, -1e6, 1};
  const GatherRows op = {
      stage.in(Array::of(F32, 1, 4, [&](int64_t, int64_t i) { return values[i]; })),
      stage.in(Array::indices({0})), stage.out(Array::poison(F16, 1, 4))};
  device().run(op);
  EXPECT_EQ(stage.read(op.y).values, (std::vector<double>{65504, INFINITY, -INFINITY, 1}));
}

TEST_P(NonFinite, ArgmaxCanReportIt) {
  const double odd[] = {NAN, INFINITY, -INFINITY, 2};
  for (const int cols : {9, 70001}) {
    Stage stage(device());
    const Array x = Array::of(
        F32, 4, cols, [&](int64_t m, int64_t col) { return col == cols - 2 ? odd[m] : col == 1; });
    const Argmax op = {stage.in(x), stage.out(Array::indices({7, 7, 7, 7})), true};
    device().run(op);
    EXPECT_EQ(stage.read(op.indices).values, (std::vector<double>{-1, -1, -1, cols - 2.0}));
  }
}

/// Only a clamp may end an infinity, since it gives what any large number would.
TEST_P(NonFinite, ItPassesTheActivations) {
  // Six gates, and their ups.
  const Array odd = {
      F32, 1, 12, {NAN, 1, -INFINITY, INFINITY, 1, 1, 1, NAN, 1, 1, INFINITY, -INFINITY}};
  for (const Activation activation : kActivations) {
    for (const int tokens : {1, 70}) {
      Stage stage(device());
      const auto result = [&](int rows) { return stage.out(Array::poison(F32, rows, 6)); };
      const SwiGlu apart = {stage.in(odd), result(1), activation};
      const Linear fused = {.x = stage.in(activations(F32, tokens, 64)),
                            .weights = device().load(random_matrix(Format::Q8_0, 12, 64, 1)),
                            .y = result(tokens),
                            .bias = apart.x,
                            .swiglu = true,
                            .activation = activation};
      device().record({apart, fused}).run();
      for (const Array& y : {stage.read(apart.y), stage.read(fused.y)}) {
        for (int f = 0; f < 6; ++f) {
          EXPECT_EQ(std::isfinite(y.at(y.rows - 1, f)), activation == Activation::Clamped && f >= 3)
              << "activation " << static_cast<int>(activation) << ", " << y.rows << " rows, at "
              << f;
        }
      }
    }
  }
}

TEST_P(NonFinite, NoCapHidesIt) {
  Stage stage(device());
  const SoftCap op = {stage.in({F32, 1, 5, {NAN, INFINITY, -INFINITY, 3e38, -3e38}}),
                      stage.out({F32, 1, 5, {0, 0, 0, 0, 0}}), 0.5F};
  device().run(op);
  const Array y = stage.read(op.y);
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(std::isnan(y.values[i])) << i;
  EXPECT_NEAR(y.values[3], 0.5, 1e-6);
  EXPECT_NEAR(y.values[4], -0.5, 1e-6);
}

}  // namespace
}  // namespace packdot
