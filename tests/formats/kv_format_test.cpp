// Names, layouts and the encoder that kernels call.
#include <limits>

#include "formats/kv/decode.h"
#include "formats/kv/encode.h"
#include "formats/kv/svd.h"
#include "formats/kv_pages.h"
#include "formats/weights.h"
#include "support/refusal.h"

namespace packdot {
namespace {

TEST(kv_names, RoundTrip) {
  for (const std::string_view name : kPageFormats) {
    const PageFormat format = parse_page_format(name);
    EXPECT_EQ(parse_page_format(name_of(format)), format) << name;
  }
  EXPECT_EQ(parse_page_format("Affine3:G64:per_channel"),
            (PageFormat{.mode = PageMode::Affine, .bits = 3, .group = 64, .per_channel = true}));
}

TEST(kv_names, CodesAreAliases) {
  const std::pair<const char*, const char*> aliases[] = {
      {"M0", "affine4"}, {"M0/2", "affine2"},
      {"M1/3", "lut3"},  {"M2:r4", "sketch:r4"},
      {"M3", "f16"},     {"M3/int8", "int8"},
      {"T3", "turbo3"},  {"M4:svd_shared", "project:svd-shared"}};
  for (const auto& [alias, name] : aliases) EXPECT_EQ(name_of(parse_page_format(alias)), name);
}

TEST(kv_names, RefuseWhatIsUnknown) {
  const std::pair<const char*, const char*> cases[] = {
      {"", "unknown page format"},      {"affine5", "'affine5'"},
      {"f16:g32", "no option 'g32'"},   {"lut4:symmetric", "no option 'symmetric'"},
      {"affine4:gx", "no option 'gx'"}, {"affine4:g0", "group size"},
      {"turbo3:g24", "power of two"},   {"sketch:r0", "rank"}};
  for (const auto& each : cases) {
    EXPECT_TRUE(refuses([&] { parse_page_format(each.first); }, each.second)) << each.first;
  }
}

TEST(kv_layout, BytesOfAUsualPage) {
  const std::pair<const char*, int64_t> sizes[] = {{"f16", 16384},
                                                   {"f32", 32768},
                                                   {"int8", 8320},
                                                   {"affine8", 9216},
                                                   {"affine4", 5120},
                                                   {"affine3", 4096},
                                                   {"affine2", 3072},
                                                   {"affine4:symmetric", 4608},
                                                   {"lut4", 4224},
                                                   {"turbo3", 3600},
                                                   {"sketch", 6400},
                                                   {"project", 4352},
                                                   {"project:svd", 6400},
                                                   {"project:svd-shared", 4352},
                                                   {"affine4:per-channel", 5120}};
  for (const auto& [name, bytes] : sizes) {
    EXPECT_EQ(page_bytes(header_of(name, 64, 128).shape), bytes) << name;
  }
}

TEST(kv_layout, ArraysStartAtMultiplesOf16InOrder) {
  const kv::PageLayout layout(header_of("affine3:g20", 5, 50).shape);
  EXPECT_EQ(layout.sizes, (std::array<int64_t, 8>{120, 0, 30, 30}));
  EXPECT_EQ(layout.offsets, (std::array<int64_t, 8>{0, 128, 128, 160, 192, 192, 192, 192}));
  EXPECT_EQ(layout.bytes, 192);
}

TEST(kv_layout, CutsRankAndSegmentsToThePage) {
  const auto format = [](const char* name) {
    return kv::PageLayout(header_of(name, 5, 64).shape).format;
  };
  EXPECT_EQ(format("sketch:r9:s7").rank, 5);
  EXPECT_EQ(format("sketch:r9:s7").segments, 5);
  EXPECT_EQ(format("project:r99").rank, 31);
  EXPECT_EQ(format("project:svd-shared:r99").rank, 32);
}

TEST(kv_layout, RefusesImpossibleShapes) {
  using enum PageMode;
  const std::pair<PageShape, const char*> cases[] = {
      {{.tokens = 0}, "token count"},
      {{.head_size = 0}, "head size"},
      {{{.mode = Affine, .group = 0}}, "group size"},
      {{{.mode = Sketch, .rank = 0}}, "rank"},
      {{{.mode = Lut, .segments = 0}}, "segment"},
      {{{.mode = PageMode{9}}}, "unknown mode 9"},
      {{{.order = PayloadOrder{2}}}, "unknown payload order"},
      {{{.escape = EscapeType{3}}}, "unknown escape type"},
      {{{.basis = ProjectBasis{4}}}, "unknown basis"},
      {{{Affine, 5}}, "bits, not 5"},
      {{{Lut, 8}}, "bits, not 8"},
      {{{.mode = Turbo3, .group = 24}}, "power of two"},
      {{{.mode = Project, .group = 24}}, "power of two"}};
  for (const auto& each : cases) EXPECT_TRUE(refuses([&] { page_bytes(each.first); }, each.second));
}

TEST(kv_encoder, WritesEveryByteAndNoMore) {
  const std::vector<float> values = Gaussian()(13 * 50);
  for (const std::string_view name : kPageFormats) {
    const kv::PageLayout layout(header_of(name, 13, 50).shape);
    std::vector<std::byte> zeros(layout.bytes + 16);
    std::vector<std::byte> ones(zeros.size(), std::byte{255});
    EXPECT_TRUE(kv::encode_page(layout, values, zeros.data()));
    EXPECT_TRUE(kv::encode_page(layout, values, ones.data()));
    for (size_t i = 0; i < ones.size(); ++i) {
      ASSERT_EQ(ones[i] == zeros[i], i < zeros.size() - 16) << name << ", byte " << i;
    }
  }
}

TEST(kv_encoder, WhatAPageCannotHoldDoesNotComeBackFinite) {
  using Limits = std::numeric_limits<float>;
  for (const float odd : {Limits::quiet_NaN(), Limits::infinity(), -Limits::max(), 1e9F,
                          Limits::denorm_min(), 0.0F}) {
    for (const size_t step : {1, 7}) {
      std::vector<float> values = Gaussian()(40 * 50);
      for (size_t i = 0; i < values.size(); i += step) values[i] = odd;
      for (const std::string_view name : kPageFormats) {
        const kv::PageLayout layout(header_of(name, 40, 50).shape);
        std::vector<std::byte> page(layout.bytes);
        const std::vector<std::byte> basis(2 * 2 * 4 * 32);
        const bool held = kv::encode_page(layout, values, page.data(),
                                          {.tanh_strength = step == 1 ? 0.0F : 2.0F});
        std::vector<float> decoded(values.size());
        kv::decode_page({layout, page.data(), basis.data()}, decoded);
        const auto finite = [](float x) { return std::isfinite(x); };
        SCOPED_TRACE(testing::Message() << name << " of " << odd);
        EXPECT_EQ(held, std::abs(odd) < 1 || (name == "f32" && finite(odd)));
        EXPECT_EQ(std::ranges::all_of(decoded, finite), held);
        EXPECT_EQ(std::ranges::none_of(decoded, finite) && !finite(odd), !finite(odd));
      }
    }
  }
}

/// Row i of the block is Hadamard row i, scaled. Repeated and zero singular values are included.
TEST(kv_svd, FindsKnownDirections) {
  constexpr size_t kCols = 16;
  const auto wave = [](size_t row, size_t col) {
    return std::popcount(row & col) % 2 ? -0.25F : 0.25F;
  };
  for (const size_t rows : {6, 16, 40}) {
    const std::array<float, 6> lengths = {1, 1, 900, 0, 30, 4};
    std::vector<float> block(rows * kCols);
    for (size_t i = 0; i < lengths.size() * kCols; ++i) {
      block[i] = lengths[i / kCols] * wave(i / kCols, i % kCols);
    }
    std::vector<float> vectors(3 * kCols);
    kv::leading_directions(block, kCols, vectors);
    for (size_t i = 0; i < vectors.size(); ++i) {
      const size_t expected = std::array{2, 4, 5}[i / kCols];
      const float sign = std::copysign(1.0F, vectors[i / kCols * kCols]);
      EXPECT_NEAR(sign * vectors[i], wave(expected, i % kCols), 1e-6) << rows << " rows";
    }
  }
}

}  // namespace
}  // namespace packdot
