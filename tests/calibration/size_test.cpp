#include <gtest/gtest.h>

#include <random>

#include "calibration/size_search.h"
#include "packdot/calibrate.h"
#include "support/refusal.h"

namespace packdot::calibration {
namespace {

TEST(Size, TheSearchFindsWhatTryingEveryMixFinds) {
  std::minstd_rand random;
  std::vector<std::vector<Option>> lists(5);
  for (std::vector<Option>& list : lists) {
    for (int i = 0; i < 4; ++i)
      list.push_back({i == 0 ? 0 : random() % 100, static_cast<double>(random() % 1000)});
  }
  const auto total = [&](auto option_of) {
    Option sum = {0, 0};
    for (size_t i = 0; i < lists.size(); ++i)
      sum = {sum.bytes + lists[i][option_of(i)].bytes, sum.loss + lists[i][option_of(i)].loss};
    return sum;
  };
  for (const uint64_t budget : {0ULL, 30ULL, 120ULL, 250ULL, 1ULL << 60}) {
    double least = 1e9;
    for (int mix = 0; mix < 1 << 10; ++mix) {
      const Option sum = total([&](size_t i) { return mix >> (2 * i) & 3; });
      if (sum.bytes <= budget) least = std::min(least, sum.loss);
    }
    const std::vector<size_t> chosen = cheapest_options(lists, budget);
    const Option found = total([&](size_t i) { return chosen[i]; });
    EXPECT_LE(found.bytes, budget);
    EXPECT_EQ(found.loss, least) << budget;
  }
}

TEST(Size, IsReadAsPeopleTypeIt) {
  EXPECT_EQ(parse_size("1234"), 1234);
  EXPECT_EQ(parse_size("4.5GB"), 4'500'000'000);
  EXPECT_EQ(parse_size("8.2g"), 8'200'000'000);
  EXPECT_EQ(parse_size(" 700 MiB"), 700 << 20);
  for (const char* text : {"", "0", "-1GB", "4,5GB", "1e9", "GB", "3 bits", "99999999TB"})
    EXPECT_TRUE(refuses([&] { parse_size(text); }, "a size must be")) << text;
}

}  // namespace
}  // namespace packdot::calibration
