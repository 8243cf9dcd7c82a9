// The device's copies of pages. The vectors check the order of evictions.
#include "formats/kv_pages.h"
#include "packdot/kv_attention.h"
#include "support/refusal.h"

namespace packdot {
namespace {

class kv_page_cache : public testing::Test {
 protected:
  std::vector<KvPage> pages(int count, const PageHeader& header = header_of("f16", 4, 8),
                            const SharedBasis& basis = {}) {
    std::vector<KvPage> all;
    while (std::ssize(all) < count) {
      all.push_back(KvPage::encode(header, gaussian_(4 * 8), {.basis = basis}));
    }
    return all;
  }

  static constexpr int64_t kPage = 64;
  Gaussian gaussian_;
  const Device device_ = Device::open("reference");
  KvTrace trace_;
};

TEST_F(kv_page_cache, ABatchTakesItsHitsFirst) {
  const std::vector<KvPage> all = pages(4);
  PageAttention attention(device_, {2 * kPage});
  attention.prepare(std::span(all).last(2));
  const std::vector<float> query = gaussian_(8);
  EXPECT_EQ(attention.score({query}, all, &trace_), PageAttention(device_).score({query}, all));
  EXPECT_EQ(trace_.cache_hits, 2);
  EXPECT_EQ(trace_.cache_misses, 2);
  EXPECT_EQ(trace_.max_resident_bytes, 2 * kPage);
  EXPECT_TRUE(attention.is_resident(all[0]));
  EXPECT_FALSE(attention.is_resident(all[3]));
}

TEST_F(kv_page_cache, APageListedTwiceIsUploadedOnce) {
  PageAttention(device_).prepare(std::vector(2, pages(1)[0]), &trace_);
  EXPECT_EQ(trace_.host_to_device_bytes, kPage);
}

TEST_F(kv_page_cache, ASharedBasisIsUploadedOnceAndLeavesWithItsLastPage) {
  const PageHeader header = header_of("project:svd-shared:g8:r2", 4, 8);
  const SharedBasis basis = SharedBasis::fit(header.shape, gaussian_(20 * 8));
  const std::vector<KvPage> all = pages(3, header, basis);
  const int64_t page = page_bytes(header.shape);
  const int64_t shared = 2 * 2 * 8;
  PageAttention attention(device_, {page + shared});
  attention.prepare(all, &trace_);
  EXPECT_EQ(trace_.host_to_device_bytes, 3 * page + shared);
  EXPECT_EQ(trace_.cache_evicted_bytes, 2 * page);
  EXPECT_EQ(attention.resident_bytes(), page + shared);
  attention.release(all);
  EXPECT_EQ(attention.resident_bytes(), 0);
}

TEST_F(kv_page_cache, PagesThatNoLongerExistDoNotPileUp) {
  const std::vector<KvPage> kept = pages(3);
  PageAttention attention(device_);
  attention.prepare(kept);
  for (int step = 0; step < 100; ++step) attention.prepare(pages(1), &trace_);
  EXPECT_LE(trace_.max_resident_bytes, 7 * kPage);
  EXPECT_EQ(trace_.cache_evictions, 0);
  for (const KvPage& page : kept) EXPECT_TRUE(attention.is_resident(page));
}

TEST_F(kv_page_cache, RefusesBadOptions) {
  EXPECT_TRUE(refuses([&] { PageAttention(device_, {-1}); }, "budget of -1"));
  EXPECT_TRUE(refuses([&] { PageAttention(device_, {.eviction = Eviction{2}}); }, "unknown"));
}

}  // namespace
}  // namespace packdot
