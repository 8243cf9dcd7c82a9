#include "runtime/page_pool.h"

#include <gtest/gtest.h>

#include <optional>
#include <random>

#include "support/refusal.h"

namespace packdot {
namespace {

using List = std::vector<int32_t>;

constexpr size_t kExactPage = 2 * 2 * 3 * 64 * 64 * 2;
constexpr size_t kPackedPage = kExactPage * 5 / 16;

std::shared_ptr<PagePool> pool_of(int pages, int sequences, const KvOptions& options = {}) {
  return std::make_shared<PagePool>(Device::open("reference"),
                                    PoolShape{2, 3, 64, pages, sequences, 200}, options);
}

KvOptions windowed() {
  KvOptions options = kv_preset("affine4");
  options.window = options.sink = 1;
  return options;
}

List list(std::span<const int32_t> pages) { return {pages.begin(), pages.end()}; }

TEST(PagePool, ListsTakeAndReturnPages) {
  const auto pool = pool_of(2, 2);
  EXPECT_EQ(pool->bytes_per_token(), kExactPage / 64);
  EXPECT_EQ(pool->exact(1).pages(), 4);
  PageList first(pool);
  first.grow(65);
  {
    PageList second(pool);
    second.grow(1);
    first.truncate(64);
    second.grow(128);
    EXPECT_EQ(list(second.exact()), (List{2, 1, 3}));
    EXPECT_TRUE(refuses([&] { first.grow(1); }, "the KV cache is full"));
    EXPECT_EQ(list(first.exact()), List{0});
    EXPECT_EQ(pool->lists(), 2);
  }
  EXPECT_EQ(pool->bytes_in_use(), kExactPage);
  EXPECT_EQ(pool->lists(), 1);
}

TEST(PagePool, OnlyTheSinkAndTheWindowStayExact) {
  const auto pool = pool_of(10, 1, windowed());
  EXPECT_EQ(pool->bytes_per_token(), (2 * kExactPage + 9 * kPackedPage) / 640);
  PageList pages(pool);
  for (const int count : {200, 70}) {
    pages.grow(count);
    pages.retire();
  }
  EXPECT_EQ(list(pages.exact()), (List{0, -1, -1, 3, 1}));
  EXPECT_EQ(list(pages.packed()), (List{-1, 0, 1, 2, -1}));
  EXPECT_EQ(pool->bytes_in_use(), 3 * kExactPage + 3 * kPackedPage);

  pages.truncate(200);
  EXPECT_EQ(pages.tokens(), 200);
  EXPECT_EQ(list(pages.packed()), (List{-1, 0, 1, -1}));
  pages.truncate(150);
  EXPECT_EQ(pages.tokens(), 128);
}

TEST(PagePool, SharedPagesAreNeverWrittenAgain) {
  const auto pool = pool_of(4, 2);
  std::optional<PageList> first(std::in_place, pool);
  first->grow(150);
  PageList second(*first, 150);
  EXPECT_EQ(second.tokens(), 128);
  EXPECT_EQ(pool->bytes_in_use(), 3 * kExactPage);
  first->truncate(100);
  EXPECT_EQ(first->tokens(), 64);
  first.reset();
  EXPECT_EQ(pool->bytes_in_use(), 2 * kExactPage);
  second.truncate(100);
  EXPECT_EQ(second.tokens(), 100);
}

TEST(PagePool, HasRoomForAnyUseWithinItsShape) {
  constexpr int kSequences = 4;
  const auto pool = pool_of(30, kSequences, windowed());
  std::mt19937 random(1);
  std::optional<PageList> lists[kSequences];
  for (auto& each : lists) each.emplace(pool);
  for (int pass = 0; pass < 20000; ++pass) {
    int64_t room = 200;
    for (auto& each : lists) {
      const int64_t count = std::min<int64_t>(random() % (room + 1), 30 * 64 - each->tokens());
      ASSERT_NO_THROW(each->grow(count)) << pass;
      room -= count;
    }
    for (auto& each : lists) each->retire();
    const size_t chosen = random() % kSequences;
    const auto length = static_cast<int64_t>(random() % 4000);
    if (pass % 7 == 0) lists[chosen]->truncate(length);
    if (pass % 11 == 0) lists[chosen].emplace(*lists[(chosen + 1) % kSequences], length);
  }
  for (auto& each : lists) each.reset();
  EXPECT_EQ(pool->bytes_in_use(), 0);
}

}  // namespace
}  // namespace packdot
