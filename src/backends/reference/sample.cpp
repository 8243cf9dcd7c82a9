#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "backends/reference/kernels.h"
#include "ops/sample_weights.h"

namespace packdot::reference {
namespace {

std::vector<int32_t> ranked(const std::vector<float>& logits) {
  const float top = std::ranges::max(logits);
  std::vector<int32_t> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::stable_sort(tokens, {}, [&](int32_t token) { return top - logits[token]; });
  return tokens;
}

std::vector<float> changed(const Sample& op, const SampleSettings& row, std::vector<float> logits) {
  for (int64_t t = 0; row.mask >= 0 && row.mask < op.masks.rows && t < op.x.cols; ++t) {
    if ((op.masks.row<uint32_t>(row.mask)[t / 32] >> t % 32 & 1) == 0) logits[t] = kBanned;
  }
  const int64_t first = std::max(row.first_bias, 0);
  for (int64_t i = first; i < std::min(first + row.biases, op.biases.rows); ++i) {
    const LogitBias& bias = *op.biases.row<LogitBias>(i);
    if (bias.token >= 0 && bias.token < op.x.cols)
      logits[bias.token] = biased(logits[bias.token], bias, row);
  }
  return logits;
}

int32_t drawn(const SampleSettings& row, const std::vector<float>& logits) {
  const std::vector<int32_t> tokens = ranked(logits);
  const float top = logits[tokens[0]];
  if (top <= kBanned) return Sample::kNoneAllowed;
  if (is_greedy(row)) return tokens[0];

  std::vector<uint64_t> sums;
  uint64_t total = 0;
  uint64_t kept = 0;
  for (const int32_t token : tokens) {
    const float drop = top - logits[token];
    if (!has_weight(drop, scale_of(row)) || (row.top_k > 0 && std::ssize(sums) == row.top_k)) break;
    const uint32_t weight = weight_of(drop, scale_of(row));
    sums.push_back(total += weight);
    if (weight >= least_weight(row)) kept += weight;
  }
  if (row.top_p < 1)
    kept = std::min(kept, *std::ranges::upper_bound(sums, top_p_target(row, total)));
  return tokens[std::ranges::upper_bound(sums, part_of(kept, row.uniform)) - sums.begin()];
}

}  // namespace

void run(const Sample& op, int /*threads*/) {
  for (int64_t m = 0; m < op.x.rows; ++m) {
    const std::vector logits(op.x.row<float>(m), op.x.row<float>(m) + op.x.cols);
    const SampleSettings& row = *op.settings.row<SampleSettings>(m);
    int32_t& token = op.tokens.row<int32_t>(0)[m];
    token = Sample::kNotFinite;
    if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) continue;
    token =
        row.token >= 0 && row.token < op.x.cols ? row.token : drawn(row, changed(op, row, logits));
    if (token < 0 || !op.logprobs || row.alternatives < 0) continue;

    const std::vector<int32_t> best = ranked(logits);
    const double top = logits[best[0]];
    double sum = 0;
    for (const float logit : logits) sum += std::exp(logit - top);
    const auto logprob = [&](int32_t of) {
      return static_cast<float>(logits[of] - top - std::log(sum));
    };
    float* const out = op.logprobs.row<float>(m);
    out[0] = logprob(token);
    for (int64_t i = 0; i < std::min({int64_t{row.alternatives}, op.logprobs.cols - 1, op.x.cols});
         ++i)
      out[1 + i] = logprob(op.alternatives.row<int32_t>(m)[i] = best[i]);
  }
}

}  // namespace packdot::reference
