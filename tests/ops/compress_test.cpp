#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cmath>

#include "formats/kv/decode.h"
#include "ops/harness.h"
#include "ops/page_formats.h"
#include "support/devices.h"

namespace packdot {
namespace {

using enum DType;
using enum Placing;

PACKDOT_DEVICE_SUITE(CompressOp);

struct PageCase {
  int tokens, size;
};
constexpr PageCase kPageCases[] = {{64, 128}, {16, 7}, {256, 200}};

/// Compresses every page of `rows` as keys.
Array compressed(const Device& device, const Array& rows, const PageShape& shape) {
  const int64_t pages = rows.rows / shape.tokens;
  Stage stage(device);
  const Tensor all = stage.in(Array::of(I32, 1, pages, [](int64_t, int64_t i) { return i; }));
  const auto pool = [&](const PageFormat& format) {
    return stage.out(Array::poison(U8, pages, page_bytes({format, shape.tokens, shape.head_size})));
  };
  const KvCompress op = {{stage.in(rows), stage.in(rows), 1, shape.tokens},
                         {pool(shape.format), pool({}), shape.format},
                         all,
                         all};
  device.run(op);
  stage.expect_like(stage);
  return stage.read(op.packed.keys);
}

std::vector<std::byte> page_of(const Array& pages, int64_t row) {
  std::vector<std::byte> bytes;
  for (int i = 0; i < pages.cols; ++i)
    bytes.push_back(std::byte(static_cast<int>(pages.at(row, i))));
  return bytes;
}

std::vector<float> decoded(const Array& pages, int64_t row, const PageShape& shape) {
  std::vector<float> values(int64_t{shape.tokens} * shape.head_size);
  kv::decode_page({kv::PageLayout(shape), page_of(pages, row).data()}, values);
  return values;
}

/// A page of each kind. The last holds numbers that are not finite.
Array awkward_pages(Random& random, const PageCase& shape) {
  return Array::of(F16, 8 * shape.tokens, shape.size, [&](int64_t row, int64_t col) {
    const double value = uniform(random, -1, 1);
    const double zeros[] = {0.0, -0.0, 0.0, -0.0, 1.5};
    const double wild[] = {NAN, INFINITY, -INFINITY, value, value, value};
    const double kinds[] = {3 * value,
                            value + (col % 31 == 2 ? 300 : 0),
                            1e-6 * value,
                            std::clamp(9e4 * value, -65504.0, 65504.0),
                            zeros[random() % 5],
                            -2.5,
                            std::round(8 * value) / 2,
                            wild[random() % 6]};
    return kinds[row / shape.tokens];
  });
}

TEST_P(CompressOp, ScaledFormatsHaveTheBytesOfTheHost) {
  Random random(1);
  for (const PageCase& size : kPageCases) {
    const Array rows = awkward_pages(random, size);
    for (const std::string& name : kValueFormats) {
      const PageShape shape = {parse_page_format(name), size.tokens, size.size};
      if (shape.format.mode == PageMode::Lut) continue;
      const Array actual = compressed(device(), rows, shape);
      const Array expected = compressed(reference_device(), rows, shape);
      for (int page = 0; page < actual.rows; ++page) {
        EXPECT_TRUE(page_of(actual, page) == page_of(expected, page))
            << name << ", " << size.tokens << " by " << size.size << ", page " << page;
      }
    }
  }
}

/// Where two bases fit almost equally well a device may find either, so the errors are compared.
TEST_P(CompressOp, FittedFormatsLoseWhatTheHostLoses) {
  Random random(2);
  std::vector<std::string> names = kKeyOnlyFormats;
  std::ranges::copy_if(kValueFormats, std::back_inserter(names),
                       [](const std::string& name) { return name.starts_with("lut"); });
  for (const PageCase& size : kPageCases) {
    const Array rows = awkward_pages(random, size);
    for (const std::string& name : names) {
      const PageShape shape = {parse_page_format(name), size.tokens, size.size};
      const Array actual = compressed(device(), rows, shape);
      const Array expected = compressed(reference_device(), rows, shape);
      for (int page = 0; page < actual.rows; ++page) {
        SCOPED_TRACE(fmt::format("{}, {} by {}, page {}", name, size.tokens, size.size, page));
        const std::vector<float> ours = decoded(actual, page, shape);
        const std::vector<float> hosts = decoded(expected, page, shape);
        const auto finite = [](float value) { return std::isfinite(value); };
        EXPECT_TRUE(page != 7 || std::ranges::none_of(ours, finite));
        // In page 3 a stored number may overflow, and which does depends on the basis.
        if (page == 3 || page == 7) continue;
        EXPECT_TRUE(std::ranges::all_of(ours, finite));
        const double* exact = &rows.values[page * ours.size()];
        double lost = 0, lost_by_host = 0, energy = 0;
        for (size_t i = 0; i < ours.size(); ++i) {
          lost += std::pow(ours[i] - exact[i], 2);
          lost_by_host += std::pow(hosts[i] - exact[i], 2);
          energy += exact[i] * exact[i];
        }
        // Rounding to f16 adds its own energy, and moves that of the loss by a random share.
        const double rounding = 0x1p-22 * energy + 0x1p-50 * static_cast<double>(ours.size());
        EXPECT_NEAR(lost, lost_by_host, 1e-3 * lost_by_host + rounding);
      }
    }
  }
}

TEST_P(CompressOp, WideHeads) {
  Random random(3);
  for (const int size : {512, 576}) {
    const Array rows = Array::random(random, F16, 128, size, -3, 3);
    for (const char* name :
         {"affine4:g64:per-channel", "affine4:g64", "affine3:g128", "int8", "turbo3"}) {
      const PageShape shape = {parse_page_format(name), 64, size};
      const Array actual = compressed(device(), rows, shape);
      EXPECT_TRUE(actual.values == compressed(reference_device(), rows, shape).values)
          << name << ", heads of " << size;
    }
  }
}

TEST_P(CompressOp, BoundsOfWideHeadsWhoseValuesAreTheKeys) {
  const PageShape shape = {parse_page_format("affine4:g64"), 64, 576};
  Random random(5);
  const Array keys = Array::random(random, F16, 128, shape.head_size);
  expect_matches_reference(device(), [&](Stage& stage) -> std::vector<Op> {
    const Tensor rows = stage.in(keys);
    const auto pool = [&](DType type, int64_t cols) {
      return stage.out(Array::poison(type, 2, cols));
    };
    return {KvCompress{{rows, rows},
                       {pool(U8, page_bytes(shape)), pool(U8, page_bytes(shape)), shape.format,
                        shape.format, pool(F16, 2 * keys.cols)},
                       stage.in(Array::indices({1, 0})),
                       stage.in(Array::indices({0, 1}))}};
  });
}

TEST_P(CompressOp, WritesTheListedPagesAlone) {
  constexpr int kHeads = 2, kTokens = 16, kSize = 40, kPages = 4;
  Random random(4);
  const Array keys = Array::random(random, F16, kPages * kHeads * kTokens, kSize, -30, 30);
  const Array values = Array::random(random, F16, keys.rows, kSize);
  const PageShape key_shape = {parse_page_format("affine8:per-channel"), kTokens, kSize};
  const PageShape value_shape = {parse_page_format("affine8"), kTokens, kSize};
  Stage stage(device());
  const auto pool = [&](DType type, int64_t cols) {
    return stage.out(Array::poison(type, 3 * kHeads, cols), Strided);
  };
  const KvCompress op = {{stage.in(keys), stage.in(values), kHeads, kTokens},
                         {pool(U8, page_bytes(key_shape)), pool(U8, page_bytes(value_shape)),
                          key_shape.format, value_shape.format, pool(F16, 2 * kSize)},
                         stage.in(Array::indices({3, -1, kPages, 0, 0, 1})),
                         stage.in(Array::indices({0, 1, 1, 3, -1, 2}))};
  device().run(op);
  stage.expect_like(stage);

  const Array bounds = stage.read(op.packed.bounds);
  for (const auto& [from, to, shape, step] :
       {std::tuple(&keys, op.packed.keys, key_shape, 60.0 / 255),
        {&values, op.packed.values, value_shape, 2.0 / 255}}) {
    const Array pages = stage.read(to);
    for (int row = 0; row < pages.rows; ++row) {
      if (row / kHeads == 1) {
        EXPECT_EQ(std::ranges::count(page_of(pages, row), std::byte{0xFF}), pages.cols);
        EXPECT_TRUE(std::isnan(bounds.at(row, 0)));
        continue;
      }
      const std::vector<float> stored = decoded(pages, row, shape);
      const int first = ((row < kHeads ? 3 : 1) * kHeads + row % kHeads) * kTokens;
      for (int d = 0; d < kSize; ++d) {
        std::vector<double> channel;
        for (int t = 0; t < kTokens; ++t) {
          channel.push_back(from->at(first + t, d));
          // Half a step, and the rounding of the scale and the bias.
          ASSERT_NEAR(stored[t * kSize + d], channel.back(), 0.7 * step);
        }
        if (from != &keys) continue;
        EXPECT_EQ(bounds.at(row, d), std::ranges::min(channel));
        EXPECT_EQ(bounds.at(row, kSize + d), std::ranges::max(channel));
      }
    }
  }
}

}  // namespace
}  // namespace packdot
