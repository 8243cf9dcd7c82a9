// Shares out the bits of a KV cache.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "calibration/kv_sensitivity.h"
#include "calibration/size_search.h"
#include "core/check.h"
#include "core/math.h"
#include "models/cache_groups.h"
#include "packdot/adapter.h"

namespace packdot {
namespace calibration {
namespace {

constexpr int64_t kKvChunkTokens = 1024;

/// Heads of a layer whose keys get one format, as their values do.
struct HeadRun {
  int layer;
  int first;
  int heads;
  int head_size;
  int64_t pages;  ///< in a sequence of the usual context

  uint64_t bytes(const PageFormat& format) const {
    return pages * heads * page_bytes({format, kPageTokens, head_size});
  }
};

std::vector<HeadRun> head_runs(const ModelSpec& spec, bool by_head) {
  std::vector<HeadRun> runs;
  for (int layer = 0; layer < spec.layers; ++layer) {
    const AttentionSpec* const own = own_cache_of(spec, layer);
    if (own == nullptr) continue;
    const int tokens = own->window > 0 ? std::min(own->window, kDefaultContext) : kDefaultContext;
    const int heads = by_head && own->index.heads == 0 ? 1 : own->kv_heads;
    for (int first = 0; first < own->kv_heads; first += heads)
      runs.push_back({layer, first, heads, own->head_size, ceil_div(tokens, kPageTokens)});
  }
  return runs;
}

/// The bytes that are left once all have the narrowest formats.
uint64_t spare_bytes(const std::vector<HeadRun>& runs, float bits) {
  check(!runs.empty(), "the model has no KV cache");
  uint64_t in_f16 = 0;
  uint64_t least = 0;
  for (const HeadRun& run : runs) {
    for (const Side side : {kKeySide, kValueSide}) {
      in_f16 += run.bytes({});
      least += run.bytes(kv_candidates(side).front());
    }
  }
  const double allowed = static_cast<double>(in_f16) * bits / 16;
  check(allowed >= static_cast<double>(least) && bits <= 16,
        "a value of this model's cache takes {:.4g} to 16 bits, not {}",
        16 * static_cast<double>(least) / static_cast<double>(in_f16), bits);
  return static_cast<uint64_t>(allowed) - least;
}

/// Two for each run: the candidates for its keys, and for its values.
std::vector<size_t> choose_candidates(const std::vector<HeadRun>& runs,
                                      const std::vector<LayerLosses>& losses, uint64_t spare) {
  std::vector<std::vector<Option>> lists;
  uint64_t unit = 0;
  for (const HeadRun& run : runs) {
    const LayerLosses& own = *std::ranges::find(losses, run.layer, &LayerLosses::layer);
    for (const Side side : {kKeySide, kValueSide}) {
      const std::vector<PageFormat> formats = kv_candidates(side);
      std::vector<Option>& list = lists.emplace_back();
      for (int64_t i = 0; i < std::ssize(formats); ++i) {
        const double loss = own.sides[side].row(i).segment(run.first, run.heads).sum();
        check(std::isfinite(loss), "the attention of layer {} is not finite", run.layer);
        list.push_back({run.bytes(formats[i]) - run.bytes(formats.front()), loss});
        unit = std::gcd(unit, list.back().bytes);
      }
    }
  }
  // In whole units, the knapsack has nothing to round.
  for (std::vector<Option>& list : lists) {
    for (Option& option : list) option.bytes /= unit;
  }
  return cheapest_options(lists, spare / unit);
}

Subject subject_of(const Checkpoint& model, std::string_view text, const KvSearchOptions& options) {
  Subject subject = {
      model, model_spec(model), {Device::open(options.device, {options.threads}), options.threads}};
  const SubjectText own = subject.tokenize(text);
  // With fewer, hardly any token would read a compressed page.
  const int64_t least =
      round_up(options.window, kPageTokens) + round_up(options.sink, kPageTokens) + 2 * kPageTokens;
  const int64_t length =
      std::min<int64_t>({chunk_length_for(subject.spec, std::max(kKvChunkTokens, 2 * least)),
                         std::ssize(own.tokens), options.tokens});
  check(length >= least,
        "with this window and sink, the search needs {} tokens in a row; it has {}", least, length);
  subject.take_chunks(own, length, options.tokens);
  return subject;
}

}  // namespace
}  // namespace calibration

KvOptions search_kv_policy(const Checkpoint& model, std::string_view text,
                           const KvSearchOptions& options) {
  using namespace calibration;
  KvOptions policy = {.window = options.window, .sink = options.sink};
  check_kv_values(policy, 0);
  const Checkpoint merged = merge_adapters(model, options.threads);
  const Subject subject = subject_of(merged, text, options);
  const std::vector<HeadRun> runs = head_runs(subject.spec, options.by_head);
  const uint64_t spare = spare_bytes(runs, options.bits);
  const std::vector<size_t> chosen =
      choose_candidates(runs, measure_kv_losses(subject, options), spare);
  for (size_t i = 0; i < runs.size(); ++i) {
    const HeadRun& run = runs[i];
    const bool whole = run.heads == own_cache_of(subject.spec, run.layer)->kv_heads;
    policy.layers.push_back({run.layer, kv_candidates(kKeySide)[chosen[2 * i]],
                             kv_candidates(kValueSide)[chosen[2 * i + 1]],
                             whole ? std::nullopt : std::optional(run.first)});
  }
  return policy;
}

}  // namespace packdot
