// The public calls. Each checks all its arguments before it touches the cache.
#include <algorithm>

#include "core/check.h"
#include "formats/kv/page_data.h"
#include "packdot/kv_attention.h"
#include "runtime/kv/shortlist.h"
#include "runtime/kv/steps.h"

namespace packdot {
namespace {

using kv::Pages;

class Arguments {
 public:
  explicit Arguments(std::string_view call) : call_(call) {}

  void pages(Pages list, PageKind kind) {
    const std::string_view name = kind == PageKind::Key ? "key" : "value";
    check(!list.empty(), "{}: there are no {} pages", call_, name);
    if (head_size_ == 0) head_size_ = list[0].head_size();
    for (size_t i = 0; i < list.size(); ++i) {
      check(list[i].header().kind == kind, "{}: {} page {} is of the other kind", call_, name, i);
      check(list[i].head_size() == head_size_, "{}: {} page {} has head size {}, not {}", call_,
            name, i, list[i].head_size(), head_size_);
    }
  }

  void matrix(std::string_view name, QueryRows rows, int64_t cols) const {
    check(rows.rows >= 1, "{}: {} must have at least 1 row, not {}", call_, name, rows.rows);
    kv::check_matrix(call_, name, rows.values, rows.rows, cols);
  }

  void scoring(QueryRows queries, Pages keys) {
    pages(keys, PageKind::Key);
    matrix("the queries", queries, head_size_);
  }

  void step(QueryRows queries, std::span<const HeadPages> heads) {
    check(!heads.empty(), "{}: there are no KV heads", call_);
    scoring(queries, heads[0].keys);
    check(queries.rows % std::ssize(heads) == 0, "{}: {} queries are not a multiple of {} KV heads",
          call_, queries.rows, heads.size());
    for (const HeadPages& head : heads) {
      pages(head.keys, PageKind::Key);
      pages(head.values, PageKind::Value);
      same_lengths("the keys and values", head.keys, head.values);
      same_lengths("two KV heads", heads[0].keys, head.keys);
      for (const auto& [i, logits] : head.ready_logits) {
        check(i < head.keys.size(), "{}: there are ready logits for page {}, but only {} pages",
              call_, i, head.keys.size());
        matrix("the ready logits", {logits, queries.rows / std::ssize(heads)},
               head.keys[i].tokens());
      }
    }
  }

  void shortlist(const ShortlistRules& rules, std::span<const float> query) const {
    const auto at_least = [&](std::string_view name, int64_t value, int least) {
      check(value >= least, "{}: {} must be at least {}, not {}", call_, name, least, value);
    };
    at_least("sink", rules.sink, 0);
    at_least("recent", rules.recent, 0);
    at_least("top_k", rules.top_k, 0);
    at_least("refine_k", rules.refine_k, 0);
    at_least("sketch_size", rules.sketch_size, 1);
    check(rules.relevance <= Relevance::Sketch, "{}: the relevance {} is unknown", call_,
          static_cast<int>(rules.relevance));
    check(rules.top_k == 0 || !query.empty(), "{}: top_k is {}, which needs a query", call_,
          rules.top_k);
  }

 private:
  void same_lengths(std::string_view what, Pages a, Pages b) const {
    check(a.size() == b.size(), "{}: {} have {} and {} pages", call_, what, a.size(), b.size());
    for (size_t i = 0; i < a.size(); ++i) {
      check(a[i].tokens() == b[i].tokens(), "{}: {} have {} and {} tokens in page {}", call_, what,
            a[i].tokens(), b[i].tokens(), i);
    }
  }

  std::string_view call_;
  int head_size_ = 0;
};

/// Calls `step` with each KV head and its queries.
void for_each_head(kv::PageCall& call, QueryRows queries, std::span<const HeadPages> heads,
                   auto step) {
  for (const HeadPages& head : heads) {
    call.hold(head.keys, head.ready_logits);
    call.hold(head.values);
  }
  const size_t size = queries.values.size() / heads.size();
  for (size_t i = 0; i < heads.size(); ++i) {
    step(QueryRows{queries.values.subspan(i * size, size), queries.rows / std::ssize(heads)},
         heads[i]);
  }
}

/// A device that lacks the kernels would otherwise say so only after pages had been uploaded.
void check_kernels(const Device& device) {
  const PageShape shape = {.tokens = 1, .head_size = 1};
  const Buffer page = device.allocate(DType::U8, 1, page_bytes(shape));
  const Buffer x = device.allocate(DType::F32, 1, 1);
  const Buffer y = device.allocate(DType::F32, 1, 1);
  device.workspace_bytes(ScorePages{x, {shape, {page}}, y});
  device.workspace_bytes(MixPages{x, {shape, {page}}, y});
}

}  // namespace

struct PageAttention::State {
  kv::PageCache cache;

  /// Gives `work` a PageCall, and adds to the trace only if it returns.
  auto run(KvTrace* trace, auto work) {
    kv::PageCall call(cache, trace);
    auto result = work(call);
    call.report();
    return result;
  }
};

PageAttention::PageAttention(const Device& device, const PageCacheOptions& options)
    : state_(std::make_unique<State>(State{{device, options}})) {
  check_kernels(device);
}

PageAttention::PageAttention(PageAttention&&) noexcept = default;
PageAttention& PageAttention::operator=(PageAttention&&) noexcept = default;
PageAttention::~PageAttention() = default;

std::vector<float> PageAttention::score(QueryRows queries, Pages keys, KvTrace* trace) {
  Arguments("score").scoring(queries, keys);
  return state_->run(trace, [&](kv::PageCall& call) {
    call.hold(keys);
    return call.score(queries, keys);
  });
}

std::vector<float> PageAttention::mix(QueryRows weights, Pages values,
                                      std::span<const float> accumulator, KvTrace* trace) {
  Arguments arguments("mix");
  arguments.pages(values, PageKind::Value);
  arguments.matrix("the weights", weights, kv::tokens_of(values));
  const int64_t cols = values[0].head_size();
  if (!accumulator.empty()) arguments.matrix("the accumulator", {accumulator, weights.rows}, cols);
  return state_->run(trace, [&](kv::PageCall& call) {
    std::vector<float> sums(accumulator.begin(), accumulator.end());
    sums.resize(weights.rows * cols);
    call.hold(values);
    call.mix(weights, values, sums);
    return sums;
  });
}

AttentionResult PageAttention::attend(QueryRows queries, std::span<const HeadPages> heads,
                                      KvTrace* trace) {
  Arguments("attend").step(queries, heads);
  return state_->run(trace, [&](kv::PageCall& call) {
    ++call.counts().steps[heads.size() > 1   ? "grouped"
                          : queries.rows > 1 ? "multi_query"
                                             : "single_query"];
    AttentionResult result;
    for_each_head(call, queries, heads, [&](QueryRows own, const HeadPages& head) {
      kv::attend_head(call, own, head, result);
    });
    return result;
  });
}

std::vector<float> PageAttention::attend_streaming(QueryRows queries,
                                                   std::span<const HeadPages> heads,
                                                   KvTrace* trace) {
  Arguments("attend_streaming").step(queries, heads);
  return state_->run(trace, [&](kv::PageCall& call) {
    ++call.counts().steps["streaming"];
    std::vector<float> output;
    for_each_head(call, queries, heads, [&](QueryRows own, const HeadPages& head) {
      kv::RunningSoftmax softmax(own);
      softmax.add(call, head);
      softmax.finish(output);
    });
    return output;
  });
}

std::vector<float> PageAttention::relevance(std::span<const float> query, Pages keys,
                                            const ShortlistRules& shortlist, KvTrace* trace) {
  Arguments arguments("relevance");
  arguments.shortlist(shortlist, query);
  arguments.scoring({query}, keys);
  return state_->run(trace, [&](kv::PageCall& call) {
    return kv::Shortlister(call, query, keys, shortlist).relevance();
  });
}

std::vector<size_t> PageAttention::select(std::span<const float> query, Pages keys,
                                          const ShortlistRules& shortlist, KvTrace* trace) {
  Arguments arguments("select");
  arguments.shortlist(shortlist, query);
  arguments.pages(keys, PageKind::Key);
  if (!query.empty()) arguments.matrix("the query", {query}, keys[0].head_size());
  return state_->run(trace, [&](kv::PageCall& call) {
    kv::ReadyLogits ready;
    return kv::Shortlister(call, query, keys, shortlist).select(ready);
  });
}

std::vector<float> PageAttention::attend_shortlist(std::span<const float> query,
                                                   const HeadPages& head,
                                                   const ShortlistRules& shortlist,
                                                   KvTrace* trace) {
  Arguments arguments("attend_shortlist");
  arguments.shortlist(shortlist, query);
  arguments.step({query}, {&head, 1});
  return state_->run(trace, [&](kv::PageCall& call) {
    ++call.counts().steps["shortlist"];
    return kv::Shortlister(call, query, head.keys, shortlist).attend(head);
  });
}

void PageAttention::prepare(Pages pages, KvTrace* trace) {
  kv::PageCall call(state_->cache, trace);
  call.hold(pages);
  for (const KvPage& page : pages) call.fetch(page);
  call.report();
}

void PageAttention::release(Pages pages) {
  for (const KvPage& page : pages) state_->cache.release(page);
}

bool PageAttention::is_resident(const KvPage& page) const { return state_->cache.contains(page); }

int64_t PageAttention::resident_bytes() const { return state_->cache.resident_bytes(); }

}  // namespace packdot
