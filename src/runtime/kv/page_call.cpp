#include "runtime/kv/page_call.h"

#include <algorithm>

#include "formats/kv/page_data.h"
#include "runtime/kv/trace.h"

namespace packdot::kv {
namespace {

/// The leading pages that one launch can read.
Pages first_run(Pages pages) {
  pages = pages.first(std::min(pages.size(), kMostRunPages));
  const auto end = std::ranges::find_if(pages, [&](const KvPage& page) {
    return page.header().shape != pages[0].header().shape ||
           page.shared_basis() != pages[0].shared_basis();
  });
  return {pages.begin(), end};
}

void count_reads(Pages run, KvTrace& trace) {
  const PageLayout& layout = run[0].data()->layout;
  const int64_t payload = layout.size_of(Array::Payload) + layout.size_of(Array::Escape);
  int64_t all = layout.shares_basis() ? std::ssize(run[0].shared_basis().array().bytes) : 0;
  for (const int64_t size : layout.sizes) all += size;
  trace.payload_bytes_read += payload * std::ssize(run);
  trace.metadata_bytes_read += (all - payload) * std::ssize(run);
}

void copy_rows(int64_t rows, int64_t cols, const float* from, int64_t from_stride, float* to,
               int64_t to_stride) {
  for (int64_t row = 0; row < rows; ++row) {
    std::copy_n(from + row * from_stride, cols, to + row * to_stride);
  }
}

}  // namespace

int64_t tokens_of(Pages pages) {
  int64_t tokens = 0;
  for (const KvPage& page : pages) tokens += page.tokens();
  return tokens;
}

PageCall::PageCall(PageCache& cache, KvTrace* trace)
    : cache_(cache), trace_(trace), counts_{.timed = trace != nullptr && trace->timed} {}

void PageCall::hold(Pages pages, const ReadyLogits& ready) {
  for (size_t i = 0; i < pages.size(); ++i) {
    if (ready.contains(i) || held_.contains(pages[i].id())) continue;
    if (auto hit = cache_.find(pages[i], counts_)) held_.emplace(pages[i].id(), std::move(*hit));
  }
}

PreparedPage PageCall::fetch(const KvPage& page) {
  const auto found = held_.find(page.id());
  return found != held_.end() ? found->second : cache_.fetch(page, counts_);
}

template <class Product>
std::vector<float> PageCall::launch(QueryRows input, Pages pages, int64_t cols,
                                    KvTrace::Stage KvTrace::*stage) {
  std::vector<PreparedPage> prepared;
  PageRun run = {pages[0].header().shape};
  for (const KvPage& page : pages) run.pages.push_back(prepared.emplace_back(fetch(page)).bytes);
  run.basis = prepared[0].basis;

  const Device& device = cache_.device();
  const Buffer x = device.allocate(DType::F32, input.rows, std::ssize(input.values) / input.rows);
  const Buffer y = device.allocate(DType::F32, input.rows, cols);
  const Op op = Product{x, std::move(run), y};
  std::vector<float> result(input.rows * cols);
  if (trace_ != nullptr) {
    const auto sent = static_cast<int64_t>(input.values.size_bytes());
    const auto rest = std::span(result).size_bytes() + device.workspace_bytes(op);
    count_reads(pages, counts_);
    counts_.host_to_device_bytes += sent;
    counts_.max_temporary_bytes =
        std::max(counts_.max_temporary_bytes, sent + static_cast<int64_t>(rest));
    ++counts_.kernels[device.describe(op)];
  }
  const StageScope scope(counts_, stage, std::ssize(pages));
  device.upload(x, std::as_bytes(input.values));
  device.run(op);
  // This waits for the kernel, so evicted pages may be freed afterwards.
  device.download(y, std::as_writable_bytes(std::span(result)));
  return result;
}

std::vector<float> PageCall::score(QueryRows queries, Pages keys, const ReadyLogits& ready,
                                   size_t first) {
  const int64_t tokens = tokens_of(keys);
  std::vector<float> logits(queries.rows * tokens);
  for (float* column = logits.data(); !keys.empty();) {
    const auto next = ready.lower_bound(first);
    const size_t unscored = next == ready.end() ? keys.size() : next->first - first;
    const Pages run =
        unscored == 0 ? keys.first(1) : first_run(keys.first(std::min(unscored, keys.size())));
    const int64_t cols = tokens_of(run);
    const std::vector<float> part =
        unscored == 0 ? next->second : launch<ScorePages>(queries, run, cols, &KvTrace::score);
    copy_rows(queries.rows, cols, part.data(), cols, column, tokens);
    column += cols;
    first += run.size();
    keys = keys.subspan(run.size());
  }
  return logits;
}

void PageCall::mix(QueryRows weights, Pages values, std::span<float> sums) {
  const int64_t tokens = std::ssize(weights.values) / weights.rows;
  std::vector<float> slice;
  for (const float* column = weights.values.data(); !values.empty();) {
    const Pages run = first_run(values);
    const int64_t cols = tokens_of(run);
    slice.resize(weights.rows * cols);
    copy_rows(weights.rows, cols, column, tokens, slice.data(), cols);
    const std::vector<float> part =
        launch<MixPages>({slice, weights.rows}, run, run[0].head_size(), &KvTrace::mix);
    std::ranges::transform(sums, part, sums.begin(), std::plus());
    column += cols;
    values = values.subspan(run.size());
  }
}

void PageCall::report() {
  if (trace_ != nullptr) *trace_ += counts_;
}

}  // namespace packdot::kv
