#include "packdot/kv_attention.h"

#include <limits>
#include <numeric>

#include "formats/kv_pages.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace packdot {
namespace {

constexpr int kSize = 50;

std::vector<float> decoded(std::span<const KvPage> pages) {
  std::vector<float> all;
  for (const KvPage& page : pages) std::ranges::copy(page.decode(), std::back_inserter(all));
  return all;
}

/// Dense attention in double precision.
AttentionResult expected(std::span<const float> queries, const HeadPages& head) {
  const std::vector<float> keys = decoded(head.keys);
  const std::vector<float> values = decoded(head.values);
  AttentionResult result;
  for (; !queries.empty(); queries = queries.subspan(kSize)) {
    std::vector<double> terms(keys.size() / kSize);
    for (size_t i = 0; i < keys.size(); ++i)
      terms[i / kSize] += double{queries[i % kSize]} * keys[i];
    result.logits.insert(result.logits.end(), terms.begin(), terms.end());
    const double peak = std::ranges::max(terms);
    for (double& term : terms) term = std::exp(term - peak);
    const double total = std::accumulate(terms.begin(), terms.end(), 0.0);
    std::vector<double> sums(kSize);
    for (size_t i = 0; i < values.size(); ++i)
      sums[i % kSize] += terms[i / kSize] / total * values[i];
    result.output.insert(result.output.end(), sums.begin(), sums.end());
  }
  return result;
}

class kv_attention : public OnEveryDevice {
 protected:
  void append(HeadPages& head, std::string_view keys, std::string_view values, int tokens,
              int count = 1) {
    for (int i = 0; i < count; ++i) {
      const int64_t start =
          head.keys.empty() ? 0 : head.keys.back().header().token_start + head.keys.back().tokens();
      head.keys.push_back(KvPage::encode(header_of(keys, tokens, kSize, PageKind::Key, start),
                                         gaussian_(tokens * kSize)));
      head.values.push_back(KvPage::encode(header_of(values, tokens, kSize, PageKind::Value, start),
                                           gaussian_(tokens * kSize)));
    }
  }

  HeadPages pages(int count, int tokens = 8) {
    HeadPages head;
    append(head, "affine4", "affine4", tokens, count);
    return head;
  }

  Gaussian gaussian_;
  const std::vector<float> queries_ = gaussian_(3 * kSize, 0.3F);
  const std::span<const float> query_ = std::span(queries_).first(kSize);
};
INSTANTIATE_TEST_SUITE_P(, kv_attention, testing::ValuesIn(list_devices()), device_name);

TEST_P(kv_attention, EveryFormatInOneListWithNanInUnusedBytes) {
  HeadPages head;
  int tokens = 1;
  for (const std::string_view name : kPageFormats) {
    append(head, name, holds_values(parse_page_format(name)) ? name : "turbo3", tokens, 2);
    tokens = (tokens + 12) % 67 + 1;
  }
  const AttentionResult dense = expected(queries_, head);
  for (KvPage& page : head.keys) page = with_unused_bits_set(page);
  for (KvPage& page : head.values) page = with_unused_bits_set(page);
  // With a budget of 0, each page evicts the one before, which the same launch still reads.
  for (const PageCacheOptions& options : {PageCacheOptions{}, PageCacheOptions{0}}) {
    PageAttention attention(device(), options);
    const AttentionResult result = attention.attend({queries_, 3}, head);
    EXPECT_TRUE(same_sums(result.logits, dense.logits));
    EXPECT_TRUE(same_sums(result.output, dense.output));
    EXPECT_TRUE(same_sums(attention.attend_streaming({queries_, 3}, head), dense.output));
  }
}

TEST_P(kv_attention, KeysWithABiasOfNorm600) {
  PageAttention attention(device());
  for (const char* name : {"affine8:per-channel", "affine4:per-channel", "project:svd:r32"}) {
    HeadPages head = pages(3, 64);
    for (KvPage& page : head.keys) {
      std::vector<float> keys = gaussian_(64 * kSize);
      for (size_t i = 0; i < keys.size(); i += kSize) {
        for (const size_t channel : {1, 20, 33, 49}) keys[i + channel] += 300;
      }
      page = KvPage::encode(header_of(name, 64, kSize), keys);
    }
    const AttentionResult dense = expected(queries_, head);
    const AttentionResult result = attention.attend({queries_, 3}, head);
    EXPECT_TRUE(same_sums(result.logits, dense.logits)) << name;
    EXPECT_TRUE(same_sums(result.output, dense.output)) << name;
  }
}

TEST_P(kv_attention, LongListsAreCutIntoRuns) {
  HeadPages head = pages(600, 2);
  PageAttention attention(device());
  const std::vector<float> dense = expected(queries_, head).output;
  head.ready_logits[300] = attention.score({queries_, 3}, {&head.keys[300], 1});
  KvTrace trace;
  EXPECT_TRUE(same_sums(attention.attend_streaming({queries_, 3}, head, &trace), dense));
  EXPECT_EQ(trace.score, (KvTrace::Stage{4, 599, 256}));
  EXPECT_EQ(trace.mix, (KvTrace::Stage{3, 600, 256}));
  EXPECT_TRUE(same_sums(attention.attend({queries_, 3}, head).output, dense));
}

TEST_P(kv_attention, ReadyLogitsAreUsedAsGiven) {
  HeadPages head = pages(3, 2);
  head.ready_logits[1] = {1e4F, -1e4F};
  PageAttention attention(device());
  const AttentionResult result = attention.attend({query_}, head);
  EXPECT_EQ(result.logits[3], -1e4F);
  EXPECT_EQ(result.weights, (std::vector<float>{0, 0, 1, 0, 0, 0}));
  const std::vector<float> values = head.values[1].decode();
  const auto first = std::span(values).first(kSize);
  EXPECT_TRUE(same_sums(result.output, first));
  EXPECT_TRUE(same_sums(attention.attend_streaming({query_}, head), first));
  EXPECT_TRUE(same_sums(attention.attend_shortlist(query_, head, {.sink = 3}), first));
  EXPECT_FALSE(attention.is_resident(head.keys[1]));
}

TEST_P(kv_attention, MixAddsTheAccumulator) {
  const HeadPages head = pages(2);
  const std::vector<float> weights = gaussian_(3 * 16);
  PageAttention attention(device());
  std::vector<float> sums = attention.mix({weights, 3}, head.values);
  std::ranges::transform(sums, queries_, sums.begin(), std::plus());
  EXPECT_TRUE(same_sums(attention.mix({weights, 3}, head.values, queries_), sums));
}

TEST_P(kv_attention, AShortlistReadsOnlyItsPagesAndScoresEachOnce) {
  const HeadPages head = pages(20);
  const ShortlistRules shortlist = {.sink = 1, .recent = 9, .top_k = 5, .refine_k = 2};
  HeadPages chosen;
  for (const size_t i : PageAttention(device()).select(query_, head.keys, shortlist)) {
    chosen.keys.push_back(head.keys[i]);
    chosen.values.push_back(head.values[i]);
  }
  KvTrace trace;
  EXPECT_TRUE(same_sums(PageAttention(device()).attend_shortlist(query_, head, shortlist, &trace),
                        expected(query_, chosen).output));
  EXPECT_EQ(trace.score.pages, 3 + 5);
  EXPECT_EQ(trace.mix.pages, 3 + 2);
  EXPECT_EQ(trace.cache_misses, 8 + 5);
}

TEST_P(kv_attention, WindowsNeedNoQuery) {
  const HeadPages head = pages(5);
  PageAttention attention(device());
  EXPECT_EQ(attention.select({}, head.keys, {.sink = 8, .recent = 9}),
            (std::vector<size_t>{0, 3, 4}));
  EXPECT_EQ(attention.select({}, head.keys, {}).size(), 5);
  EXPECT_EQ(attention.select({}, head.keys, {.recent = INT64_MAX}).size(), 5);
}

TEST_P(kv_attention, DerivedStatisticsAreExactForPagesOfOneToken) {
  const HeadPages head = pages(12, 1);
  const AttentionResult dense = expected(query_, head);
  PageAttention attention(device());
  for (const Relevance relevance : {Relevance::Envelope, Relevance::Sketch}) {
    const ShortlistRules shortlist = {.top_k = 1, .relevance = relevance, .approximate_rest = true};
    EXPECT_TRUE(same_sums(attention.relevance(query_, head.keys, shortlist), dense.logits));
    EXPECT_TRUE(same_sums(attention.attend_shortlist(query_, head, shortlist), dense.output));
  }
}

TEST_P(kv_attention, ATraceCountsAndChangesNoResult) {
  const HeadPages head = pages(3);
  const auto page = std::ssize(head.keys[0].bytes());
  PageAttention attention(device());
  KvTrace trace = {.timed = true};
  const std::vector<float> traced = attention.attend({queries_, 3}, head, &trace).output;
  EXPECT_EQ(attention.attend({queries_, 3}, head).output, traced);
  const int64_t operands = 4 * 3 * (kSize + 24);
  EXPECT_EQ(trace.payload_bytes_read + trace.metadata_bytes_read, 6 * page);
  EXPECT_EQ(trace.host_to_device_bytes, 6 * page + operands);
  EXPECT_GE(trace.max_temporary_bytes, operands);
  EXPECT_EQ(trace.prepare.pages, 6);
  for (const auto& stage : {trace.prepare, trace.score, trace.softmax, trace.mix}) {
    EXPECT_GT(stage.milliseconds, 0);
  }
  int64_t launches = 0;
  for (const auto& [name, count] : trace.kernels) launches += count;
  EXPECT_EQ(launches, 2);

  KvTrace later;
  attention.attend({query_}, head, &later);
  attention.attend({queries_, 3}, std::vector(3, head), &later);
  attention.attend_streaming({query_}, head, &later);
  EXPECT_EQ(later.score.milliseconds, 0);
  EXPECT_EQ(later.cache_misses, 0);
  trace += later;
  EXPECT_EQ(trace.steps,
            (std::map<std::string, int64_t>{
                {"single_query", 1}, {"multi_query", 1}, {"grouped", 1}, {"streaming", 1}}));
  EXPECT_EQ(trace.score.pages, 18);
  EXPECT_EQ(trace.score.largest_batch, 3);
  EXPECT_EQ(trace.max_resident_bytes, 6 * page);
}

TEST_P(kv_attention, RefusalsLeaveTheCacheAndTheTrace) {
  const HeadPages head = pages(2);
  PageAttention attention(device());
  KvTrace trace;
  const auto step = [&](QueryRows queries, const std::vector<HeadPages>& heads, const char* cause) {
    EXPECT_TRUE(refuses([&] { attention.attend(queries, heads, &trace); }, cause));
    EXPECT_TRUE(refuses([&] { attention.attend_streaming(queries, heads, &trace); }, cause));
  };
  std::vector<float> nans = queries_;
  nans[kSize + 2] = std::numeric_limits<float>::quiet_NaN();
  const KvPage narrow = KvPage::encode(header_of("f16", 8, 1, PageKind::Value), gaussian_(8));
  step({query_}, {}, "no KV heads");
  step({query_}, {HeadPages{}}, "no key pages");
  step({query_}, {{head.keys, {}}}, "no value pages");
  step({query_}, {{head.keys, pages(3).values}}, "have 2 and 3 pages");
  step({query_}, {{head.keys, pages(2, 7).values}}, "have 8 and 7 tokens in page 0");
  step({query_}, {{head.values, head.keys}}, "key page 0 is of the other kind");
  step({query_}, {{head.keys, {head.values[0], narrow}}}, "page 1 has head size 1, not 50");
  step({queries_}, {head}, "must be [1, 50], not 150 numbers");
  step({{}, 0}, {head}, "at least 1 row");
  step({nans, 3}, {head}, "element [1, 2] is nan");
  step({queries_, 3}, {head, head}, "not a multiple of 2 KV heads");
  step({queries_, 3}, {head, head, pages(2, 7)}, "two KV heads have 8 and 7 tokens");
  step({query_}, {{head.keys, head.values, {{1, gaussian_(7)}}}}, "ready logits must be [1, 8]");
  step({query_}, {{head.keys, head.values, {{2, gaussian_(8)}}}}, "ready logits for page 2");

  const std::vector<float> weights = gaussian_(16);
  EXPECT_TRUE(refuses([&] { attention.score({query_}, {}, &trace); }, "no key pages"));
  EXPECT_TRUE(refuses([&] { attention.score({weights}, head.keys, &trace); }, "[1, 50]"));
  EXPECT_TRUE(refuses([&] { attention.mix({query_}, head.values, {}, &trace); }, "[1, 16]"));
  EXPECT_TRUE(
      refuses([&] { attention.mix({weights}, head.values, weights, &trace); }, "accumulator"));
  EXPECT_TRUE(
      refuses([&] { attention.select({}, head.keys, {.top_k = 1}, &trace); }, "needs a query"));
  EXPECT_TRUE(refuses([&] { attention.relevance(weights, head.keys, {}, &trace); }, "[1, 50]"));
  const std::pair<ShortlistRules, const char*> shortlists[] = {
      {{.sink = -1}, "sink"},
      {{.recent = -1}, "recent"},
      {{.top_k = -1}, "top_k"},
      {{.refine_k = -1}, "refine_k"},
      {{.relevance = Relevance{2}}, "unknown"},
      {{.sketch_size = 0}, "sketch_size"}};
  for (const auto& each : shortlists) {
    EXPECT_TRUE(refuses([&] { attention.attend_shortlist(query_, head, each.first, &trace); },
                        each.second));
  }
  EXPECT_EQ(attention.resident_bytes(), 0);
  EXPECT_EQ(trace, KvTrace());
}

}  // namespace
}  // namespace packdot
