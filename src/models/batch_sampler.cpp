#include "models/batch_sampler.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/check.h"
#include "models/decoder.h"
#include "ops/sample_weights.h"
#include "runtime/page_tables.h"

namespace packdot {

void Draws::wait() {
  if (!download_) return;
  const std::span<const std::byte> bytes = download_();
  words_.resize(bytes.size() / sizeof(int32_t));
  std::memcpy(words_.data(), bytes.data(), bytes.size());
  download_ = nullptr;
}

Token Draws::token(int64_t row) {
  wait();
  if (words_[row] == Sample::kNotFinite) throw NotFinite();
  check(words_[row] != Sample::kNoneAllowed,
        "no token is allowed: the constraint, the mask and the biases together ban them all");
  return words_[row];
}

ScoredToken Draws::scored(int64_t row, int alternatives) {
  ScoredToken scored = {token(row)};
  const int32_t* const logprobs = &words_[rows_ + row * (1 + listed_)];
  scored.logprob = std::bit_cast<float>(logprobs[0]);
  for (int i = 0; i < alternatives; ++i) {
    scored.alternatives.push_back(
        {words_[rows_ * (2 + listed_) + row * listed_ + i], std::bit_cast<float>(logprobs[1 + i])});
  }
  return scored;
}

BatchSampler::BatchSampler(Device device, int64_t most_rows)
    : device_(std::move(device)),
      results_(device_.allocate(DType::I32, 1, most_rows * 2 * (1 + Sample::kMostAlternatives))) {}

void BatchSampler::clear() {
  settings_.clear();
  biases_.clear();
  masks_.clear();
}

void BatchSampler::add_draw(Sampler& sampler, const History& history,
                            std::span<const uint32_t> mask, int alternatives) {
  SampleSettings settings = sampler.next(history, biases_);
  settings.alternatives = alternatives;
  if (!mask.empty()) settings.mask = static_cast<int32_t>(masks_.size() / mask.size());
  masks_.insert(masks_.end(), mask.begin(), mask.end());
  settings_.push_back(settings);
}

void BatchSampler::add_given(Token token, int alternatives) {
  settings_.push_back({.token = token, .alternatives = alternatives});
}

Draws BatchSampler::launch(const Tensor& logits) {
  host_operands_.clear();
  for (const std::span<const std::byte> part :
       {std::as_bytes(std::span(settings_)), std::as_bytes(std::span(biases_)),
        std::as_bytes(std::span(masks_))}) {
    host_operands_.insert(host_operands_.end(), part.begin(), part.end());
  }
  const auto words = static_cast<int64_t>(host_operands_.size() / sizeof(int32_t));
  if (words > operands_.tensor().cols) {
    device_.synchronize();
    operands_ = device_.allocate(DType::I32, 1, std::max<int64_t>(2 * words, 1 << 16));
  }
  device_.upload(operands_.tensor().slice_cols(0, words), host_operands_);

  const int64_t rows = logits.rows;
  IndexArena in(operands_.tensor().memory);
  IndexArena out(results_.tensor().memory);
  Sample op = {logits, in.take(sizeof(SampleSettings) / sizeof(int32_t), rows), out.take(rows)};
  if (!biases_.empty())
    op.biases = in.take(sizeof(LogitBias) / sizeof(int32_t), std::ssize(biases_));
  const int64_t mask = mask_words(logits.cols);
  if (!masks_.empty()) op.masks = in.take(mask, std::ssize(masks_) / mask);
  const int64_t listed =
      std::ranges::max(settings_, {}, &SampleSettings::alternatives).alternatives;
  if (listed >= 0) (op.logprobs = out.take(1 + listed, rows)).type = DType::F32;
  if (listed > 0) op.alternatives = out.take(listed, rows);
  device_.run(op);
  clear();

  Draws draws;
  draws.download_ = device_.queue_download(results_.tensor().slice_cols(0, out.size()));
  draws.rows_ = rows;
  draws.listed_ = listed;
  return draws;
}

}  // namespace packdot
