#include <algorithm>
#include <array>
#include <cmath>

#include "core/check.h"
#include "formats/kv/page_data.h"
#include "formats/quantizers.h"

namespace packdot {
namespace {

using enum PageMode;

struct Candidate {
  PageMode mode;
  int bits = 4;
};

/// Its lists are in order of preference, and 4-bit affine follows them.
struct Tier {
  std::string_view name;
  PageMeasures limits;
  std::span<const Candidate> keys;
  std::span<const Candidate> values;
};

constexpr std::array<Candidate, 2> kKeys = {{{Affine, 2}, {Sketch}}};
constexpr std::array<Candidate, 3> kValues = {{{Affine, 2}, {Affine, 3}, {Lut, 4}}};
constexpr std::array<Tier, 4> kTiers = {{
    {"exact_baseline"},
    {"strict", {4.5F, 0.02F, 3.0F}, {}, std::span(kValues).last(1)},
    {"balanced", {6.0F, 0.05F, 4.0F}, kKeys, std::span(kValues).last(2)},
    {"aggressive", {8.0F, 0.10F, 5.5F}, kKeys, kValues},
}};

bool admits(const PageMeasures& limits, Candidate candidate, const PageMeasures& page) {
  if (candidate.mode != Affine) {
    return page.outlier_share <= limits.outlier_share && page.channel_range <= limits.channel_range;
  }
  const bool roomy = candidate.bits == 3;
  return page.outlier_share <= limits.outlier_share * (roomy ? 1.25F : 1) &&
         page.peak <= limits.peak * (roomy ? 1.2 : 1);
}

const PageRule& rule_for(const PagePolicy& policy, const PageHeader& header) {
  const PageRule* layer = header.kind == PageKind::Key ? &policy.keys : &policy.values;
  const PageRule* head = nullptr;
  for (const PageOverride& each : policy.overrides) {
    if (each.kind != header.kind || each.layer != header.layer) continue;
    if (!each.kv_head) layer = &each.rule;
    if (each.kv_head == header.kv_head) head = &each.rule;
  }
  return head != nullptr ? *head : *layer;
}

}  // namespace

PageMeasures measure_page(std::span<const float> values, int head_size) {
  kv::checked_rows("measure_page", "the values", values, head_size);
  const size_t cols = head_size;
  std::vector<float> low(values.begin(), values.begin() + head_size);
  std::vector<float> high = low;
  double squares = 0;
  for (size_t row = 0; row < values.size(); row += cols) {
    for (size_t col = 0; col < cols; ++col) {
      const float value = values[row + col];
      low[col] = std::min(low[col], value);
      high[col] = std::max(high[col], value);
      squares += double{value} * value;
    }
  }
  double ranges = 0;
  for (size_t col = 0; col < cols; ++col) ranges += double{high[col]} - low[col];
  const auto count = static_cast<double>(values.size());
  const double far = std::max(3 * std::sqrt(squares / count), 6.0);
  const auto outliers = std::ranges::count_if(values, [=](float x) { return std::abs(x) >= far; });
  return {largest_magnitude(values), static_cast<float>(static_cast<double>(outliers) / count),
          static_cast<float>(ranges / head_size)};
}

PageHeader PagePolicy::choose(const PageHeader& header, std::span<const float> page,
                              int64_t age) const {
  const PageRule& rule = rule_for(*this, header);
  check(rule.tier <= SensitivityTier::Aggressive, "choose: the tier {} is unknown",
        static_cast<int>(rule.tier));
  check(age >= 0, "choose: the age must be at least 0, not {}", age);
  PageHeader chosen = header;
  PageFormat& format = chosen.shape.format = rule.format;
  const kv::PageLayout layout(chosen.shape);
  kv::check_matrix("choose", "the page", page, layout.tokens, layout.head_size);

  const Tier& tier = kTiers[static_cast<size_t>(rule.tier)];
  const bool recent = age < recent_tokens;
  chosen.labels = {.policy_id = std::string(tier.name),
                   .tier = rule.tier,
                   .age_bucket = recent ? "recent" : "aged"};
  if (rule.tier != SensitivityTier::Exact) {
    Candidate best = {recent ? Escape : Affine};
    if (!recent) {
      const PageMeasures measures = measure_page(page, layout.head_size);
      const auto candidates = header.kind == PageKind::Key ? tier.keys : tier.values;
      const auto found = std::ranges::find_if(
          candidates, [&](Candidate each) { return admits(tier.limits, each, measures); });
      if (found != candidates.end()) best = *found;
      if (found != candidates.begin()) chosen.labels.fallback_reason = "tier_limits";
    }
    format.mode = best.mode == Sketch && project_keys ? Project : best.mode;
    format.bits = best.bits;
  }
  kv::check_kind(header.kind, format);
  return chosen;
}

}  // namespace packdot
