// Checks attention, shortlists and the page cache against DotCache's.
#include "formats/kv_pages.h"
#include "formats/kv_vector_file.h"
#include "packdot/kv_attention.h"
#include "support/devices.h"

namespace packdot {
namespace {

class kv_attention_vectors : public OnEveryDevice {};
INSTANTIATE_TEST_SUITE_P(, kv_attention_vectors, testing::ValuesIn(list_devices()), device_name);

struct Case {
  explicit Case(const KvVectorFile& file)
      : heads(file.number("heads")),
        queries(file.floats("q")),
        rows(file.shape("q")[0] * file.shape("q")[1]),
        expected{file.floats("logits"), file.floats("weights"), file.floats("output")} {
    const std::vector<std::string> keys = file.page_names(PageKind::Key);
    const std::vector<std::string> values = file.page_names(PageKind::Value);
    for (size_t i = 0; i < keys.size(); ++i) {
      HeadPages& head = heads[i / file.number("pages")];
      head.keys.push_back(file.page(keys[i]));
      head.values.push_back(file.page(values[i]));
    }
  }

  /// Part `index` of `parts`: one query, or those of one head.
  AttentionResult part(size_t parts, size_t index) const {
    const auto copy = [&](const std::vector<float>& all) {
      const auto row = row_of(all, parts, index);
      return std::vector(row.begin(), row.end());
    };
    return {copy(expected.logits), copy(expected.weights), copy(expected.output)};
  }

  std::vector<HeadPages> heads;
  std::vector<float> queries;
  int64_t rows;
  AttentionResult expected;
};

void for_each_case(auto check_case) {
  for (const KvVectorFile& file : KvVectorFile::all({"attention", "shortlist"})) {
    SCOPED_TRACE(file.name());
    check_case(file, Case(file));
  }
}

void compare(const AttentionResult& actual, const AttentionResult& expected) {
  EXPECT_TRUE(same_sums(actual.logits, expected.logits));
  EXPECT_TRUE(all_near(actual.weights, expected.weights, 1e-5, 1e-4));
  EXPECT_TRUE(same_sums(actual.output, expected.output));
}

TEST_P(kv_attention_vectors, GroupedAndStreaming) {
  for_each_case([&](const KvVectorFile& file, const Case& test) {
    PageAttention attention(device());
    KvTrace whole;
    KvTrace streamed;
    const QueryRows queries = {test.queries, test.rows};
    compare(attention.attend(queries, test.heads, &whole), test.expected);
    EXPECT_TRUE(same_sums(attention.attend_streaming(queries, test.heads, &streamed),
                          test.expected.output));
    for (const KvTrace& trace : {whole, streamed}) {
      EXPECT_EQ(trace.payload_bytes_read, file.number("payload_bytes_read"));
      EXPECT_EQ(trace.metadata_bytes_read, file.number("metadata_bytes_read"));
    }
  });
}

TEST_P(kv_attention_vectors, EachHeadAndEachQuery) {
  for_each_case([&](const KvVectorFile& /*file*/, const Case& test) {
    PageAttention attention(device());
    const size_t heads = test.heads.size();
    const int64_t share = test.rows / std::ssize(test.heads);
    for (size_t h = 0; h < heads; ++h) {
      const QueryRows queries = {row_of(test.queries, heads, h), share};
      const AttentionResult expected = test.part(heads, h);
      compare(attention.attend(queries, test.heads[h]), expected);
      EXPECT_TRUE(same_sums(attention.score(queries, test.heads[h].keys), expected.logits));
      EXPECT_TRUE(same_sums(attention.mix({expected.weights, share}, test.heads[h].values),
                            expected.output));
    }
    for (int64_t row = 0; row < test.rows; ++row) {
      compare(attention.attend({row_of(test.queries, test.rows, row)}, test.heads[row / share]),
              test.part(test.rows, row));
    }
  });
}

ShortlistRules shortlist_of(const nlohmann::json& run) {
  return {.sink = run.at("sink"),
          .recent = run.at("recent"),
          .top_k = run.at("top_k"),
          .refine_k = run.at("refine_k"),
          .relevance = run.at("relevance") == "sketch" ? Relevance::Sketch : Relevance::Envelope,
          .sketch_size = run.at("sketch_size"),
          .approximate_rest = run.at("approximate_rest")};
}

TEST_P(kv_attention_vectors, Shortlists) {
  for (const KvVectorFile& file : KvVectorFile::all({"shortlist"})) {
    const Case test(file);
    const HeadPages& head = test.heads[0];
    PageAttention attention(device());
    for (int64_t run = 0; run < file.number("runs"); ++run) {
      const std::string name = fmt::format("run.{}", run);
      const ShortlistRules shortlist = shortlist_of(file.json(name));
      const std::vector<float> relevance = file.floats(name + ".relevance");
      const std::vector<float> output = file.floats(name + ".output");
      const auto selected = file.elements<uint8_t>(name + ".selected");
      const int64_t rows = file.shape(name + ".output")[0];
      for (int64_t row = 0; row < rows; ++row) {
        SCOPED_TRACE(fmt::format("{}: {}, query {}", file.name(), name, row));
        const auto query = row_of(test.queries, test.rows, row);
        EXPECT_TRUE(same_sums(attention.relevance(query, head.keys, shortlist),
                              row_of(relevance, rows, row)));
        std::vector<size_t> expected;
        for (size_t i = 0; i < head.keys.size(); ++i) {
          if (row_of(selected, rows, row)[i] != 0) expected.push_back(i);
        }
        EXPECT_EQ(attention.select(query, head.keys, shortlist), expected);
        EXPECT_TRUE(same_sums(attention.attend_shortlist(query, head, shortlist),
                              row_of(output, rows, row)));
      }
    }
  }
}

TEST_P(kv_attention_vectors, Eviction) {
  // A real page has a multiple of 16 bytes, so every size is scaled by that.
  constexpr int kScale = 16;
  for (const KvVectorFile& file : KvVectorFile::all({"cache"})) {
    std::vector<KvPage> pages;
    for (const int bytes : file.elements<int32_t>("page_bytes")) {
      pages.push_back(KvPage::encode(header_of("f16", bytes, kScale / 2),
                                     std::vector<float>(bytes * kScale / 2)));
    }
    const auto accesses = file.elements<int32_t>("access");
    for (const auto& [name, eviction] :
         {std::pair("fifo", Eviction::Fifo), {"lru", Eviction::Lru}}) {
      PageAttention attention(device(), {kScale * file.number("budget"), eviction});
      const auto counts = file.elements<int32_t>(name);
      KvTrace trace;
      for (size_t call = 0; call < accesses.size(); ++call) {
        attention.prepare({&pages.at(accesses[call]), 1}, &trace);
        const auto expected = row_of(counts, accesses.size(), call);
        ASSERT_EQ(
            (std::vector{trace.cache_hits, trace.cache_misses, trace.cache_evictions,
                         trace.cache_evicted_bytes / kScale, attention.resident_bytes() / kScale,
                         trace.max_resident_bytes / kScale}),
            std::vector<int64_t>(expected.begin(), expected.end()))
            << file.name() << ": " << name << ", call " << call;
      }
    }
  }
}

}  // namespace
}  // namespace packdot
