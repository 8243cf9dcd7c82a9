#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "core/digest.h"
#include "core/file_range.h"
#include "core/floats.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "support/refusal.h"

namespace packdot {
namespace {

TEST(Floats, EveryHalfRoundTripsAndTiesGoToEven) {
  for (uint16_t half = 0; half < 0x7BFF; ++half) {
    const float value = f16_to_f32(half);
    const float tie = (value + f16_to_f32(half + 1)) / 2;
    ASSERT_EQ(f32_to_f16(value), half);
    ASSERT_EQ(f32_to_f16(-value), half | 0x8000);
    ASSERT_EQ(f32_to_f16(tie), half + half % 2);
    ASSERT_EQ(f32_to_f16(std::nextafter(tie, 0.0F)), half);
    ASSERT_EQ(f32_to_f16(std::nextafter(tie, INFINITY)), half + 1);
  }
}

TEST(Floats, KnownValues) {
  EXPECT_EQ(f16_to_f32(0x3C00), 1.0F);
  EXPECT_EQ(f16_to_f32(0x0001), 0x1p-24F);
  EXPECT_EQ(f16_to_f32(0xFC00), -INFINITY);
  EXPECT_EQ(f32_to_f16(65520.0F), 0x7C00);
  EXPECT_TRUE(std::isnan(f16_to_f32(f32_to_f16(NAN))));
  EXPECT_EQ(f32_to_bf16(1.00390625F), 0x3F80);
  EXPECT_EQ(f32_to_bf16(1.01171875F), 0x3F82);
  EXPECT_TRUE(std::isnan(bf16_to_f32(f32_to_bf16(NAN))));
}

TEST(Tensor, SlicesKeepTheStride) {
  std::vector<float> data(12);
  const Tensor whole{data.data(), DType::F32, 3, 4};
  EXPECT_EQ(whole.slice_rows(1, 2).slice_cols(2, 1).row<float>(1), &data[10]);
  EXPECT_TRUE(refuses([&] { whole.slice_rows(2, 2); }, "do not fit in 3"));
}

TEST(MappedFile, NamesWhatItCannotRead) {
  EXPECT_TRUE(refuses([] { MappedFile file("no/such/file"); }, "no/such/file: No such file"));
  EXPECT_TRUE(refuses([] { MappedFile file("."); }, "not a regular file"));
}

TEST(FileRange, SlicesEndWithTheRangeAndBytesOutliveIt) {
  const MappedFile whole("LICENSE");
  const FileRange part = FileRange("LICENSE").slice(100, 50);
  EXPECT_EQ(part.slice(40, 20).offset(), 140);
  EXPECT_EQ(part.slice(40, 20).size(), 10);
  EXPECT_TRUE(part.slice(60).read().bytes.empty());
  const FileBytes read = FileRange("LICENSE").slice(100, 50).slice(10).read();
  EXPECT_TRUE(std::ranges::equal(read.bytes, whole.bytes().subspan(110, 40)));
}

TEST(ParallelFor, CoversEachIndexOnceAndPassesErrorsOn) {
  std::vector<int> visits(1001);
  parallel_for(1001, 16, 3, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) ++visits[i];
  });
  EXPECT_EQ(visits, std::vector<int>(1001, 1));
  const auto throwing = [](int64_t, int64_t) { throw Error("inner"); };
  EXPECT_TRUE(refuses([&] { parallel_for(100, 1, 3, throwing); }, "inner"));
}

/// Stored files are named by it. The value is that of Python's xxhash package.
TEST(Digest, IsTheXxh128OfThePiecesOwn) {
  EXPECT_EQ(Digest().add("packdot").add(std::string(3000, 'x')).text(),
            "6b17b7b2fb98e62653c4230e8ad441f8");
}

TEST(Digest, EveryBitAndEveryBoundaryCounts) {
  std::string text(70, '\0');
  std::set<std::string> seen = {Digest().add(text).text(), Digest().add(text + '\0').text(),
                                Digest().add(text).add("").text()};
  for (size_t bit = 0; bit < 8 * text.size(); ++bit) {
    std::string other = text;
    other[bit / 8] = static_cast<char>(1 << bit % 8);
    seen.insert(Digest().add(other).text());
  }
  EXPECT_EQ(seen.size(), 3 + 8 * text.size());
}

}  // namespace
}  // namespace packdot
