#include <algorithm>
#include <cmath>
#include <span>

#include "backends/cpu/kernels.h"
#include "core/math.h"
#include "ops/op.h"

PACKDOT_SIMD_BEGIN

namespace {

/// The logits whose sums are in registers together.
constexpr int kExpertsAtOnce = 4;
constexpr int kTokensAtOnce = kRegisters / 8;
/// A task's weights stay in the cache while this many tokens pass.
constexpr int64_t kTaskTokens = 32;

struct Buffers {
  Buffers(const Route& op, Workspace& workspace)
      : x_stride(round_up(op.x.cols, kLanes)),
        x(workspace.shared<float>(op.x.rows * x_stride)),
        logits(workspace.shared<float>(op.x.rows * op.weights.rows)) {}

  int64_t x_stride;
  float* x;  ///< normalised, and padded with zeros
  float* logits;
};

template <bool kWhole, int kTokens>
HWY_INLINE void add_products(Floats (&sums)[kExpertsAtOnce][kTokens], const Row* rows,
                             const float* x, int64_t stride, int64_t k) {
  PACKDOT_UNROLL
  for (int e = 0; e < kExpertsAtOnce; ++e) {
    const Floats weights = kWhole ? load(rows[e].data + 4 * k, DType::F32) : rows[e].get(k);
    PACKDOT_UNROLL
    for (int t = 0; t < kTokens; ++t)
      sums[e][t] = hn::MulAdd(weights, load(x + t * stride + k), sums[e][t]);
  }
}

template <int kTokens>
void multiply(const Route& op, const Buffers& buffers, int64_t token, int64_t expert) {
  const int64_t count = std::min<int64_t>(op.weights.rows - expert, kExpertsAtOnce);
  const float* const x = buffers.x + token * buffers.x_stride;
  Row rows[kExpertsAtOnce];
  Floats sums[kExpertsAtOnce][kTokens];
  PACKDOT_UNROLL
  for (int e = 0; e < kExpertsAtOnce; ++e) {
    rows[e] = row_of(op.weights.row<float>(expert + std::min<int64_t>(e, count - 1)), op.x.cols);
    PACKDOT_UNROLL
    for (Floats& sum : sums[e]) sum = splat(0);
  }
  int64_t k = 0;
  for (; k + kLanes <= op.x.cols; k += kLanes)
    add_products<true>(sums, rows, x, buffers.x_stride, k);
  if (k < op.x.cols) add_products<false>(sums, rows, x, buffers.x_stride, k);
  PACKDOT_UNROLL
  for (int i = 0; i < kExpertsAtOnce * kTokens; ++i) {
    const int e = i / kTokens;
    if (e >= count) break;
    buffers.logits[(token + i % kTokens) * op.weights.rows + expert + e] =
        sum_of(sums[e][i % kTokens]);
  }
}

float element(const Tensor& vector, int64_t index) {
  return vector ? load_float(vector.row(0), vector.type, index) : 0;
}

/// Lists the best, and the lower of equals first.
void rank(const Route& op, std::span<const float> logits, std::span<int32_t> best) {
  float keys[kMaxChosenExperts];
  size_t found = 0;
  for (int32_t e = 0; e < std::ssize(logits); ++e) {
    const float key = op.scoring == Scoring::Softmax
                          ? logits[e]
                          : 1 / (1 + std::exp(-logits[e])) + element(op.choice_bias, e);
    if (found == best.size() && !(key > keys[found - 1])) continue;
    size_t place = found < best.size() ? found++ : found - 1;
    for (; place > 0 && key > keys[place - 1]; --place) {
      keys[place] = keys[place - 1];
      best[place] = best[place - 1];
    }
    keys[place] = key;
    best[place] = e;
  }
}

void choose(const Route& op, int64_t token, std::span<float> logits) {
  const std::span best(op.experts.row<int32_t>(token), chosen_experts(op));
  const std::span shares(op.shares.row<float>(token), chosen_experts(op));
  bool finite = true;
  for (int64_t e = 0; e < std::ssize(logits); ++e) {
    logits[e] += element(op.bias, e);
    finite &= std::isfinite(logits[e]);
  }
  if (op.shared) {
    op.experts.row<int32_t>(token)[best.size()] = static_cast<int32_t>(routed_experts(op));
    op.shares.row<float>(token)[best.size()] = finite ? 1 / (1 + std::exp(-logits.back())) : NAN;
    logits = logits.first(routed_experts(op));
  }
  rank(op, logits, best);

  // In logarithms, so that very low logits still have shares.
  const bool softmax = op.scoring == Scoring::Softmax;
  for (size_t j = 0; j < best.size(); ++j) {
    const float logit = logits[best[j]];
    shares[j] = softmax ? logit : std::min(logit, 0.0F) - std::log1p(std::exp(-std::abs(logit)));
  }
  const float most = softmax || op.normalize ? std::ranges::max(shares) : 0;
  float total = softmax || op.normalize ? 0 : 1;
  for (const float score : op.normalize ? shares : logits.first(softmax ? logits.size() : 0)) {
    total += std::exp(score - most);
  }
  for (size_t j = 0; j < best.size(); ++j) {
    const float scale = op.scale * (op.expert_scales ? element(op.expert_scales, best[j]) : 1);
    shares[j] = finite ? scale * std::exp(shares[j] - most) / total : NAN;
  }
}

}  // namespace

void reserve(const Route& op, Workspace& workspace) { Buffers(op, workspace); }

void run(const Route& op, Worker& worker, Workspace& workspace) {
  const Buffers buffers(op, workspace);
  for (const int64_t m : worker.share(op.x.rows)) {
    float* const x = buffers.x + m * buffers.x_stride;
    normalize(row_of(op.x, m), op.norm, row_of(x, op.x.cols));
    std::fill(x + op.x.cols, x + buffers.x_stride, 0.0F);
  }
  const int64_t groups = ceil_div(op.weights.rows, kExpertsAtOnce);
  for (const int64_t task : worker.share(groups * ceil_div(op.x.rows, kTaskTokens))) {
    const int64_t expert = task % groups * kExpertsAtOnce;
    int64_t m = task / groups * kTaskTokens;
    const int64_t end = std::min(m + kTaskTokens, op.x.rows);
    for (; m + kTokensAtOnce <= end; m += kTokensAtOnce)
      multiply<kTokensAtOnce>(op, buffers, m, expert);
    for (; m < end; ++m) multiply<1>(op, buffers, m, expert);
  }
  for (const int64_t m : worker.share(op.x.rows)) {
    choose(op, m, std::span(buffers.logits + m * op.weights.rows, op.weights.rows));
  }
}

PACKDOT_SIMD_END
