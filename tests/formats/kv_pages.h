// What the tests of KV pages share.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include "formats/kv/layout.h"
#include "packdot/kv_page.h"

namespace packdot {

inline testing::AssertionResult all_near(std::span<const float> actual,
                                         std::span<const float> expected, double absolute,
                                         double relative = 0) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  }
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!(std::abs(actual[i] - expected[i]) <= absolute + relative * std::abs(expected[i]))) {
      return testing::AssertionFailure()
             << "element " << i << " is " << actual[i] << ", not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

/// The bound on logits and outputs.
inline testing::AssertionResult same_sums(std::span<const float> actual,
                                          std::span<const float> expected) {
  return all_near(actual, expected, 1e-4, 1e-4);
}

/// Differs with every call in a test.
class Gaussian {
 public:
  std::vector<float> operator()(size_t count, float deviation = 1) {
    std::vector<float> values(count);
    for (float& value : values) value = deviation * normal_(random_);
    return values;
  }

 private:
  std::mt19937 random_;
  std::normal_distribution<float> normal_;
};

inline PageHeader header_of(std::string_view format, int tokens, int head_size,
                            PageKind kind = PageKind::Key, int64_t token_start = 0) {
  return {{parse_page_format(format), tokens, head_size}, kind, token_start};
}

/// The gaps between arrays then read as NaN. The spare bits of each group's codes are set too.
inline KvPage with_unused_bits_set(const KvPage& page) {
  const kv::PageLayout layout(page.header().shape);
  std::vector<std::byte> bytes(layout.bytes, std::byte{255});
  for (int array = 0; array < kv::kArrays; ++array) {
    const int64_t offset = layout.offsets[array];
    std::copy_n(page.bytes().begin() + offset, layout.sizes[array], bytes.begin() + offset);
  }
  for (int64_t bit = 0; bit < 8 * layout.size_of(kv::Array::Payload); ++bit) {
    const bool spare = bit % (32 * layout.words) >= layout.format.group * layout.format.bits;
    if (spare) bytes[bit / 8] |= std::byte{1} << bit % 8;
  }
  return KvPage::from_bytes(page.header(), bytes, page.shared_basis());
}

/// Every mode, and every option that changes how bytes are read.
inline constexpr std::string_view kPageFormats[] = {"f16",
                                                    "f32",
                                                    "int8",
                                                    "affine8",
                                                    "affine4",
                                                    "affine3:g20:token-major",
                                                    "affine2:symmetric",
                                                    "affine8:symmetric:g7",
                                                    "affine4:per-channel",
                                                    "affine3:g16:symmetric:per-channel",
                                                    "lut4",
                                                    "lut3:s3:token-major",
                                                    "lut2:g5",
                                                    "turbo3",
                                                    "turbo3:g2",
                                                    "sketch",
                                                    "sketch:r3:s4:g24",
                                                    "project",
                                                    "project:dct:r5:g16",
                                                    "project:svd",
                                                    "project:svd-shared:r4"};

}  // namespace packdot
