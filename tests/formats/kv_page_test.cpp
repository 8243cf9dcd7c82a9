#include "packdot/kv_page.h"

#include <limits>

#include "formats/kv_pages.h"
#include "formats/weights.h"
#include "support/refusal.h"

namespace packdot {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

class kv_page : public testing::Test {
 protected:
  KvPage encode(std::string_view format, const PageEncodeOptions& options = {}) const {
    return KvPage::encode(header_of(format, 13, 50), values_, options);
  }

  Gaussian gaussian_;
  std::vector<float> values_ = gaussian_(13 * 50);
};

double error_of(std::string_view format, std::span<const float> values,
                const PageEncodeOptions& options = {}) {
  return rms_error(KvPage::encode(header_of(format, 64, 128), values, options).decode(), values);
}

TEST_F(kv_page, CopiesShareAnIdentityAndEqualPagesDoNot) {
  const KvPage page = encode("affine4");
  const std::vector<KvPage> copies = {page};
  EXPECT_EQ(copies[0].id(), page.id());
  EXPECT_EQ(copies[0].bytes().data(), page.bytes().data());
  EXPECT_NE(encode("affine4").id(), page.id());
}

TEST_F(kv_page, RoundTripsThroughArraysAndBytes) {
  for (const std::string_view name : kPageFormats) {
    SCOPED_TRACE(name);
    const KvPage page = encode(name, {.statistics = true, .fallback = false});
    EXPECT_EQ(page.header(), header_of(name, 13, 50));
    const KvPage rebuilt = KvPage::from_arrays(page.header(), page.arrays());
    EXPECT_TRUE(same_bytes(rebuilt.bytes(), page.bytes()));
    EXPECT_EQ(rebuilt.decode(), page.decode());
    EXPECT_EQ(rebuilt.statistics().sketch, page.statistics().sketch);
    EXPECT_EQ(KvPage::from_bytes(page.header(), page.bytes(), page.shared_basis()).decode(),
              page.decode());
  }
}

TEST_F(kv_page, OneTokenOfOneChannel) {
  for (const std::string_view name : kPageFormats) {
    const KvPage page = KvPage::encode(header_of(name, 1, 1), std::array{-3.0F});
    EXPECT_NEAR(page.decode()[0], -3, 0.01) << name;
  }
}

TEST_F(kv_page, ErrorsOnGaussianValues) {
  const std::vector<float> values = gaussian_(64 * 128);
  const std::pair<const char*, double> errors[] = {{"affine2", 0.39},
                                                   {"affine3", 0.17},
                                                   {"affine4", 0.08},
                                                   {"affine4:per-channel", 0.08},
                                                   {"affine8", 0.08 * 15 / 255},
                                                   {"turbo3", 0.21}};
  for (const auto& [name, error] : errors)
    EXPECT_NEAR(error_of(name, values), error, error / 20) << name;
  EXPECT_NEAR(error_of("turbo3", values, {.unit_gain = true}), 0.79, 0.03);
  for (const char* name :
       {"sketch:r32", "sketch:r32:s4", "project:svd:r32", "project:svd-shared:r32"}) {
    EXPECT_LT(error_of(name, values), 1e-3) << name;
  }
}

TEST_F(kv_page, EightBitCodesAreBytes) {
  const std::array<float, 5> values = {-1, 0, 126.5, 253.4F, 254};
  const KvPage page = KvPage::encode(header_of("affine8:g5", 1, 5), values);
  const std::array<uint8_t, 8> codes = {0, 1, 128, 254, 255};
  EXPECT_TRUE(same_bytes(page.arrays().at("payload").bytes, std::as_bytes(std::span(codes))));
  EXPECT_EQ(page.decode(), (std::vector<float>{-1, 0, 127, 253, 254}));
}

TEST_F(kv_page, PerChannelIsAffineOfTheTranspose) {
  std::vector<float> transposed(values_.size());
  for (size_t i = 0; i < values_.size(); ++i) transposed[i % 50 * 13 + i / 50] = values_[i];
  for (const std::string name : {"affine8", "affine3:g5:token-major", "affine2:g8:symmetric"}) {
    EXPECT_TRUE(same_bytes(encode(name + ":per-channel").bytes(),
                           KvPage::encode(header_of(name, 50, 13), transposed).bytes()))
        << name;
  }
}

TEST_F(kv_page, ABiasOfNorm600SparesOnlyFormatsThatSeparateChannels) {
  const std::vector<float> plain = gaussian_(64 * 128);
  std::vector<float> keys = plain;
  for (size_t i = 5; i < keys.size(); i += 32) keys[i] += i % 64 == 5 ? 300 : -300;
  EXPECT_GT(error_of("affine4", keys), 1);
  for (const char* name : {"affine4:per-channel", "affine2:per-channel", "project:svd:r16"}) {
    EXPECT_LT(error_of(name, keys), 1.05 * error_of(name, plain)) << name;
  }
}

TEST_F(kv_page, AnInt8RowWhoseScaleVanishesIsZero) {
  const KvPage page = KvPage::encode(header_of("int8", 1, 2), std::array{1e-7F, -1e-7F});
  EXPECT_TRUE(same_bytes(page.bytes(), std::vector<std::byte>(32)));
}

TEST_F(kv_page, UnusedBytesMayHoldNan) {
  for (const std::string_view name : kPageFormats) {
    const KvPage page = encode(name);
    EXPECT_EQ(with_unused_bits_set(page).decode(), page.decode()) << name;
  }
  const KvPage page = encode("affine3:g20");
  EXPECT_FALSE(same_bytes(with_unused_bits_set(page).bytes(), page.bytes()));
}

TEST_F(kv_page, FallbackSaysWhy) {
  const KvPage page = encode("lut2:g16:s2", {.error_limit = 0.01F});
  EXPECT_EQ(page.header().labels.fallback_reason, "error_limit");
  EXPECT_TRUE(same_bytes(page.bytes(), encode("affine2:g16").bytes()));
}

TEST_F(kv_page, PagesShareOneBasis) {
  const PageHeader header = header_of("project:svd-shared:r6", 13, 50);
  const SharedBasis basis = SharedBasis::fit(header.shape, gaussian_(30 * 50));
  const KvPage page = encode("project:svd-shared", {.basis = basis});
  EXPECT_EQ(page.header(), header);
  EXPECT_EQ(page.arrays().at("basis").bytes.data(), basis.array().bytes.data());
  PageArrays arrays = page.arrays();
  EXPECT_EQ(KvPage::from_arrays(header, arrays, basis).shared_basis(), basis);
  const SharedBasis other = SharedBasis::fit(header.shape, values_);
  EXPECT_TRUE(refuses([&] { KvPage::from_arrays(header, arrays, other); }, "differs"));
  arrays.erase("basis");
  EXPECT_EQ(KvPage::from_arrays(header, arrays, basis).decode(), page.decode());

  EXPECT_EQ(SharedBasis::fit(header.shape, gaussian_(2 * 50)).array().shape[1], 2);
  EXPECT_TRUE(refuses([&] { KvPage::from_bytes(header, page.bytes()); }, "needs a basis"));
  EXPECT_TRUE(refuses([&] { encode("project:svd-shared:g16", {.basis = basis}); },
                      "is [2, 6, 32], but the page needs [4, 6, 16]"));
  EXPECT_TRUE(refuses([&] { SharedBasis::fit({}, values_); }, "f16 pages do not share"));
  EXPECT_TRUE(refuses([&] { SharedBasis::fit(header.shape, {}); }, "not 0 numbers"));
}

TEST_F(kv_page, StatisticsAreOfTheOriginalOrElseOfTheDecodedValues) {
  const std::array<float, 10> values = {1, -1, 3, -2, 5, -3, 7, -4, 9, 0.5};
  const PageStatistics stored =
      KvPage::encode(header_of("affine2", 5, 2), values, {.statistics = true}).statistics();
  EXPECT_EQ(stored.min, (std::vector<float>{1, -4}));
  EXPECT_EQ(stored.max, (std::vector<float>{9, 0.5}));
  EXPECT_TRUE(all_near(stored.mean, std::array{5.0F, -1.9F}, 1e-3));
  EXPECT_EQ(stored.sketch, (std::vector<float>{2, -1.5, 5, -3, 7, -4, 9, 0.5}));

  for (const std::string_view name : kPageFormats) {
    const KvPage page = encode(name);
    const PageStatistics derived = page.statistics();
    const PageStatistics expected =
        KvPage::encode(header_of("f32", 13, 50), page.decode(), {.statistics = true}).statistics();
    for (const auto row : {&PageStatistics::min, &PageStatistics::max, &PageStatistics::mean,
                           &PageStatistics::sketch}) {
      EXPECT_TRUE(all_near(derived.*row, expected.*row, 1e-7, 0x1p-11)) << name;
    }
  }
}

TEST_F(kv_page, EncodeRefusesValuesThatItCannotStore) {
  for (const std::string_view name : kPageFormats) {
    for (const float odd : {kNan, -std::numeric_limits<float>::infinity()}) {
      values_[53] = odd;
      EXPECT_TRUE(refuses([&] { encode(name); }, "must be finite, but element [1, 3]")) << name;
    }
    values_[53] = 1e30F;
    EXPECT_TRUE(refuses([&] { encode(name, {.statistics = name == "f32"}); }, "overflow f16"))
        << name;
  }
  values_[53] = 65519;
  EXPECT_EQ(encode("f16").decode()[53], 65504);
  values_[53] = 65520;
  EXPECT_TRUE(refuses([&] { encode("f16"); }, "overflow f16"));
  EXPECT_NEAR(encode("affine4").decode()[53], 65520, 64) << "only stored numbers have to fit";
}

TEST_F(kv_page, EncodeRefusesBadHeadersAndOptions) {
  const auto refused = [&](const PageHeader& header, std::string_view cause) {
    return refuses([&] { KvPage::encode(header, values_); }, cause);
  };
  EXPECT_TRUE(refused(header_of("f16", 12, 50), "must be [12, 50], not 650 numbers"));
  EXPECT_TRUE(refused(header_of("f16", 0, 50), "token count"));
  EXPECT_TRUE(refused(header_of("sketch", 13, 50, PageKind::Value), "only keys"));
  EXPECT_TRUE(refused(header_of("project", 13, 50, PageKind::Value), "only keys"));
  EXPECT_TRUE(refused(header_of("f16", 13, 50, PageKind{2}), "unknown kind"));
  EXPECT_TRUE(refused(header_of("f16", 13, 50, PageKind::Key, -1), "start at token -1"));
  EXPECT_TRUE(refuses([&] { encode("lut4", {.refine_steps = -1}); }, "refine_steps"));
  EXPECT_TRUE(refuses([&] { encode("lut4", {.tanh_strength = 0}); }, "tanh_strength"));
  EXPECT_TRUE(refuses([&] { encode("lut4", {.error_limit = kNan}); }, "error_limit"));
}

TEST_F(kv_page, EveryArrayMustBeThereWithItsShape) {
  for (const std::string_view format : kPageFormats) {
    const KvPage page = encode(format, {.statistics = true});
    for (const auto& entry : page.arrays()) {
      const std::string& name = entry.first;
      const auto refused = [&](auto change, std::string_view cause) {
        PageArrays arrays = page.arrays();
        change(arrays);
        return refuses([&] { KvPage::from_arrays(page.header(), arrays); }, cause);
      };
      SCOPED_TRACE(std::string(format) + ": " + name);
      EXPECT_TRUE(refused([&](PageArrays& all) { all.erase(name); }, name + " array is missing"));
      EXPECT_TRUE(refused([&](PageArrays& all) { ++all[name].shape[0]; }, name + " must be ["));
      EXPECT_TRUE(refused([&](PageArrays& all) { all[name].bytes = {}; }, "bytes, not 0"));
      if (name == "payload" || (name == "escape" && format == "int8")) continue;
      const std::vector<std::byte> nans(entry.second.bytes.size(), std::byte{255});
      EXPECT_TRUE(refused([&](PageArrays& all) { all[name].bytes = nans; }, "must be finite"));
    }
  }
}

TEST_F(kv_page, ArraysAndBytesMustAgreeWithTheHeader) {
  const KvPage page = encode("affine4");
  const auto refused = [&](std::string_view format, int head_size, std::string_view cause) {
    return refuses([&] { KvPage::from_arrays(header_of(format, 13, head_size), page.arrays()); },
                   cause);
  };
  EXPECT_TRUE(refused("affine3", 50, "payload must be [2, 13, 3], not [2, 13, 4]"));
  EXPECT_TRUE(refused("affine4", 65, "payload must be [3, 13, 4]"));
  EXPECT_TRUE(refused("affine4:symmetric", 50, "no array named 'bias'"));
  std::vector<std::byte> bytes(page.bytes().size(), std::byte{255});
  EXPECT_TRUE(refuses([&] { KvPage::from_bytes(page.header(), bytes); }, "scales must be finite"));
  bytes.pop_back();
  EXPECT_TRUE(refuses([&] { KvPage::from_bytes(page.header(), bytes); }, "must have 544 bytes"));
}

TEST(kv_codes, RoundTripAtEveryWidth) {
  std::mt19937 random;
  for (int bits = 1; bits <= 8; ++bits) {
    for (const int group : {1, 7, 8, 21, 64}) {
      std::vector<uint8_t> codes(3 * group);
      for (uint8_t& code : codes) code = random() % (1 << bits);
      EXPECT_EQ(unpack_codes(pack_codes(codes, bits, group), bits, group), codes);
    }
  }
}

TEST(kv_codes, Refusals) {
  const std::vector<uint8_t> codes = {1, 8, 2};
  EXPECT_TRUE(refuses([&] { pack_codes(codes, 3, 3); }, "the code 8 does not fit in 3 bits"));
  EXPECT_TRUE(refuses([&] { pack_codes(codes, 9, 3); }, "not 9"));
  EXPECT_TRUE(refuses([&] { pack_codes(codes, 4, 0); }, "group size"));
  EXPECT_TRUE(refuses([&] { pack_codes(codes, 4, 2); }, "not a multiple of 2"));
  EXPECT_TRUE(refuses([&] { unpack_codes(std::vector<uint32_t>(4), 3, 32); }, "multiple of 3"));
}

TEST(kv_policy, AgeTiersAndOverrides) {
  using enum SensitivityTier;
  const std::vector<float> calm = Gaussian()(8 * 16, 0.5F);
  PagePolicy policy = {
      .keys = {Balanced, parse_page_format("affine4:g16")},
      .values = {Exact, parse_page_format("turbo3")},
      .overrides = {{PageKind::Key, 1, 2, {Strict}}, {PageKind::Key, 1, {}, {Exact}}}};
  const auto chosen = [&](PageKind kind, int layer, int head, int64_t age) {
    const PageHeader header = {.shape = {{}, 8, 16}, .kind = kind, .layer = layer, .kv_head = head};
    return name_of(policy.choose(header, calm, age).shape.format);
  };
  EXPECT_EQ(chosen(PageKind::Key, 0, 2, 127), "f16");
  EXPECT_EQ(chosen(PageKind::Key, 0, 2, 128), "affine2:g16");
  EXPECT_EQ(chosen(PageKind::Key, 1, 0, 128), "f16");
  EXPECT_EQ(chosen(PageKind::Key, 1, 2, 128), "affine4");
  EXPECT_EQ(chosen(PageKind::Value, 1, 2, 0), "turbo3");
  EXPECT_TRUE(refuses([&] { chosen(PageKind::Key, 0, 0, -1); }, "age"));
  policy.values.format.mode = PageMode::Sketch;
  EXPECT_TRUE(refuses([&] { chosen(PageKind::Value, 0, 0, 0); }, "only keys"));
}

TEST(kv_policy, ProjectMayTakeThePlaceOfSketch) {
  std::vector<float> peaked(8 * 16);
  peaked[0] = 20;
  PagePolicy policy = {.keys = {SensitivityTier::Balanced}};
  const PageHeader header = policy.choose(header_of("f16", 8, 16), peaked, 500);
  EXPECT_EQ(header.shape.format.mode, PageMode::Sketch);
  EXPECT_EQ(header.labels,
            (PageLabels{"balanced", SensitivityTier::Balanced, "tier_limits", "aged"}));
  policy.project_keys = true;
  EXPECT_EQ(policy.choose(header, peaked, 500).shape.format.mode, PageMode::Project);
  peaked[1] = kNan;
  EXPECT_TRUE(refuses([&] { policy.choose(header, peaked, 500); }, "must be finite"));
}

}  // namespace
}  // namespace packdot
