#include "ops/sample.h"

#include <bit>
#include <cmath>
#include <optional>

namespace packdot {
namespace {

/// Keys are ordered as the tokens rank.
uint64_t key_of(float drop, size_t token) {
  return uint64_t{std::bit_cast<uint32_t>(drop)} << 32 | token;
}
float drop_of(uint64_t key) { return std::bit_cast<float>(static_cast<uint32_t>(key >> 32)); }
int32_t token_of(uint64_t key) { return static_cast<int32_t>(key); }

/// The largest logit, or nothing if any is not finite. On integers, the loop vectorises.
std::optional<float> top_of(std::span<const float> logits) {
  const auto ordered = [](int32_t bits) { return bits < 0 ? INT32_MIN - bits : bits; };
  int32_t top = INT32_MIN;
  int32_t widest = 0;
  for (const float logit : logits) {
    top = std::max(top, ordered(std::bit_cast<int32_t>(logit)));
    widest = std::max(widest, std::bit_cast<int32_t>(logit) & INT32_MAX);
  }
  if (widest > std::bit_cast<int32_t>(FLT_MAX)) return std::nullopt;
  return std::bit_cast<float>(ordered(top));
}

/// The keys of the `count` likeliest tokens whose drops are at most `reach`, in no order. Most
/// logits cost one comparison.
std::span<uint64_t> likeliest(std::span<const float> logits, float top, size_t count, float reach,
                              uint64_t* keys) {
  size_t kept = 0;
  const auto prune = [&] {
    std::nth_element(keys, keys + count - 1, keys + kept);
    kept = count;
    reach = drop_of(keys[count - 1]);
  };
  for (size_t token = 0; token < logits.size(); ++token) {
    const float drop = top - logits[token];
    if (drop > reach) continue;
    keys[kept++] = key_of(drop, token);
    if (kept == 2 * count) prune();
  }
  if (kept > count) prune();
  return {keys, kept};
}

uint64_t total_weight(std::span<const uint64_t> keys, float scale) {
  uint64_t total = 0;
  for (const uint64_t key : keys) total += weight_of(drop_of(key), scale);
  return total;
}

/// The rank at which the running sum of weights passes `target`. It moves that key there and the
/// likelier ones before it, in linear time.
size_t select_by_weight(std::span<uint64_t> keys, float scale, uint64_t target) {
  std::span<uint64_t> range = keys;
  while (range.size() > 1) {
    const size_t half = range.size() / 2;
    std::ranges::nth_element(range, range.begin() + static_cast<ptrdiff_t>(half));
    const uint64_t first_half = total_weight(range.first(half), scale);
    if (first_half > target) {
      range = range.first(half);
    } else {
      range = range.subspan(half);
      target -= first_half;
    }
  }
  return range.data() - keys.data();
}

/// The logits themselves, or `changed` if the row has biases or a mask.
std::span<const float> with_changes(const Sample& op, const SampleSettings& settings,
                                    std::span<const float> logits, float* changed) {
  const int64_t first = std::clamp<int64_t>(settings.first_bias, 0, op.biases.rows);
  const int64_t count = std::clamp<int64_t>(settings.biases, 0, op.biases.rows - first);
  const bool masked = settings.mask >= 0 && settings.mask < op.masks.rows;
  if (count == 0 && !masked) return logits;
  const uint32_t* const mask = masked ? op.masks.row<uint32_t>(settings.mask) : nullptr;
  for (size_t token = 0; token < logits.size(); ++token) {
    const bool allowed = !masked || (mask[token / 32] >> token % 32 & 1) != 0;
    changed[token] = allowed ? logits[token] : kBanned;
  }
  for (int64_t i = first; i < first + count; ++i)
    apply_biases({changed, logits.size()}, {op.biases.row<LogitBias>(i), 1}, settings);
  return {changed, logits.size()};
}

void write_logprobs(const Sample& op, int64_t row, float top, int64_t listed, uint64_t* keys) {
  const std::span logits(op.x.row<const float>(row), op.x.cols);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - top);
  const auto logprob = [&](int32_t token) {
    return logits[token] - top - static_cast<float>(std::log(sum));
  };
  float* const out = op.logprobs.row<float>(row);
  out[0] = logprob(op.tokens.row<int32_t>(0)[row]);
  if (listed == 0) return;
  const std::span<uint64_t> best = likeliest(logits, top, listed, INFINITY, keys);
  std::ranges::sort(best);
  for (size_t i = 0; i < best.size(); ++i)
    out[1 + i] = logprob(op.alternatives.row<int32_t>(row)[i] = token_of(best[i]));
}

}  // namespace

void check_operands(Operands& operands, const Sample& op) {
  constexpr int64_t kWord = sizeof(int32_t);
  const int64_t rows = op.x.rows;
  operands.reads({"x", &op.x, kAny, kAny, DType::F32});
  operands.require(op.x.cols > 0 && op.x.cols <= kMostSampledLogits,
                   "x must have 1 to {} columns, not {}", kMostSampledLogits, op.x.cols);
  operands.reads({"settings", &op.settings, rows, sizeof(SampleSettings) / kWord, DType::I32});
  operands.reads({"biases", &op.biases, kAny, sizeof(LogitBias) / kWord, DType::I32, true});
  operands.reads({"masks", &op.masks, kAny, mask_words(op.x.cols), DType::I32, true});
  operands.require((op.biases || op.biases.rows == 0) && (op.masks || op.masks.rows == 0),
                   "biases or masks have rows, but no memory");
  operands.writes({"tokens", &op.tokens, 1, rows, DType::I32});
  operands.writes({"logprobs", &op.logprobs, rows, kAny, DType::F32, true});
  const int64_t listed = op.logprobs ? op.logprobs.cols - 1 : 0;
  operands.require(listed >= 0 && listed <= Sample::kMostAlternatives,
                   "logprobs must have 1 to {} columns, not {}", Sample::kMostAlternatives + 1,
                   listed + 1);
  operands.writes({"alternatives", &op.alternatives, rows, listed, DType::I32, listed == 0});
}

void apply_biases(std::span<float> logits, std::span<const LogitBias> biases,
                  const SampleSettings& settings) {
  for (const LogitBias& bias : biases) {
    if (bias.token >= 0 && bias.token < std::ssize(logits))
      logits[bias.token] = biased(logits[bias.token], bias, settings);
  }
}

int32_t draw_token(std::span<const float> logits, const SampleSettings& settings, uint64_t* keys) {
  const std::optional<float> top = top_of(logits);
  if (!top) return Sample::kNotFinite;
  if (*top <= kBanned) return Sample::kNoneAllowed;
  if (is_greedy(settings))
    return static_cast<int32_t>(std::ranges::find(logits, *top) - logits.begin());

  const float scale = scale_of(settings);
  std::span<uint64_t> kept = likeliest(
      logits, *top, settings.top_k > 0 ? settings.top_k : logits.size(), 32 / scale, keys);
  const auto drop_if = [&](auto test) {
    kept = kept.first(std::remove_if(kept.begin(), kept.end(), test) - kept.begin());
  };
  drop_if([&](uint64_t key) { return !has_weight(drop_of(key), scale); });
  uint64_t total = 0;
  uint64_t drawn_from = 0;
  for (const uint64_t key : kept) {
    const uint32_t weight = weight_of(drop_of(key), scale);
    total += weight;
    if (weight >= least_weight(settings)) drawn_from += weight;
  }
  if (settings.top_p < 1) {
    // Tokens far below an even share of what top-p leaves out cannot be among those that it keeps.
    const uint64_t target = top_p_target(settings, total);
    const uint64_t least = (total - target) / kept.size() / 2;
    drop_if([&](uint64_t key) { return weight_of(drop_of(key), scale) < least; });
    kept = kept.first(select_by_weight(kept, scale, target) + 1);
    drawn_from = std::min(drawn_from, total_weight(kept, scale));
  }
  return token_of(kept[select_by_weight(kept, scale, part_of(drawn_from, settings.uniform))]);
}

void sample_row(const Sample& op, int64_t row, float* changed, uint64_t* keys) {
  const std::span logits(op.x.row<const float>(row), op.x.cols);
  const SampleSettings& settings = *op.settings.row<SampleSettings>(row);
  int32_t& token = op.tokens.row<int32_t>(0)[row];
  const std::optional<float> top = top_of(logits);
  if (!top) {
    token = Sample::kNotFinite;
  } else if (settings.token >= 0 && settings.token < op.x.cols) {
    token = settings.token;
  } else {
    token = draw_token(with_changes(op, settings, logits, changed), settings, keys);
  }
  if (!top || token < 0 || !op.logprobs || settings.alternatives < 0) return;
  write_logprobs(op, row, *top, std::min<int64_t>(settings.alternatives, op.logprobs.cols - 1),
                 keys);
}

}  // namespace packdot
