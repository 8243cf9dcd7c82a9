#include "models/answer.h"

#include <algorithm>

#include "core/check.h"
#include "ops/sample_weights.h"
#include "packdot/utf8.h"

namespace packdot {

Answer::Answer(const Tokenizer& tokenizer, GenerationOptions options, int64_t prompt_tokens,
               int context)
    : tokenizer_(tokenizer),
      options_(std::move(options)),
      // A grammar counts the first space too.
      stream_(tokenizer, options_.continues || options_.constraint),
      parser_(std::move(options_.format)) {
  const int64_t room = context - prompt_tokens;
  const int64_t limit = options_.max_tokens.value_or(INT64_MAX);
  check(prompt_tokens > 0, "the prompt is empty");
  check(room >= (limit == 0 ? 0 : 1),
        "the prompt has {} tokens, which leaves no room in the context of {}", prompt_tokens,
        context);
  check(limit >= 0, "the token limit must be at least 0, not {}", limit);
  most_tokens_ = std::min(limit, room);
  limit_reason_ = limit <= room ? StopReason::Limit : StopReason::ContextFull;
  for (const std::string& stop : options_.stop) {
    check(!stop.empty(), "a stop string is empty");
    check_utf8(stop, "a stop string");
  }
  if (!options_.allowed.empty()) allowed_.resize(mask_words(tokenizer.size()));
  for (const Token token : options_.allowed) {
    check(token >= 0 && token < tokenizer.size(),
          "the allowed token {} is outside the vocabulary of {}", token, tokenizer.size());
    allowed_[token / 32] |= 1U << token % 32;
  }
  check(!options_.constraint || options_.constraint->vocabulary() == tokenizer.size(),
        "the constraint was compiled for another vocabulary");
}

std::span<const uint32_t> Answer::mask() {
  if (!options_.constraint) return allowed_;
  if (!matcher_) matcher_ = options_.constraint->start();
  mask_.resize(mask_words(tokenizer_.size()));
  matcher_->fill(mask_);
  for (size_t word = 0; word < allowed_.size(); ++word) mask_[word] &= allowed_[word];
  return mask_;
}

void Answer::for_each_mask(std::span<const Token> drafts,
                           const std::function<void(std::span<const uint32_t>)>& use) {
  use(mask());
  int followed = 0;
  for (const Token draft : drafts) {
    if (matcher_) {
      if ((mask_[draft / 32] >> draft % 32 & 1) == 0 || is_end(draft)) break;
      matcher_->accept(draft);
      ++followed;
      if (matcher_->has_ended()) break;
    }
    use(mask());
  }
  if (followed > 0) matcher_->take_back(followed);
}

bool Answer::is_end(Token token) const {
  return std::ranges::binary_search(tokenizer_.end_tokens(), token);
}

std::optional<StopReason> Answer::push(Token token, Generation& out) {
  if (is_end(token) && (matcher_ || !options_.ignore_end)) return StopReason::EndToken;
  if (matcher_) matcher_->accept(token);
  out.tokens.push_back(token);
  const bool was_reasoning = parser_.is_reasoning();
  if (emit(stream_.push(token), false, out)) return StopReason::StopString;
  if (was_reasoning || parser_.is_reasoning()) ++out.reasoning_tokens;
  if (matcher_ && matcher_->has_ended()) return StopReason::EndToken;
  return ++tokens_ == most_tokens_ ? std::optional(limit_reason_) : std::nullopt;
}

void Answer::finish(StopReason reason, Generation& out) {
  const bool stopped = reason == StopReason::StopString || emit(stream_.finish(), true, out);
  out.reason = stopped ? StopReason::StopString : reason;
}

bool Answer::emit(std::string_view more, bool last, Generation& out) {
  const auto [reasoning, visible, calls] = parser_.push(more, last);
  out.reasoning += reasoning;
  out.tool_calls.insert(out.tool_calls.end(), calls.begin(), calls.end());
  held_ += visible;
  size_t found = std::string::npos;
  size_t possible = held_.size();
  for (const std::string& stop : options_.stop) {
    if (const size_t start = held_.find(stop); start < found) found = start, out.stop = stop;
    if (!last) possible = std::min(possible, start_of_partial(held_, stop));
  }
  const bool met = found != std::string::npos;
  const std::string text = held_.substr(0, met ? found : possible);
  held_.erase(0, text.size());
  out.text += text;
  if (options_.on_text && !text.empty()) options_.on_text(text);
  return met;
}

}  // namespace packdot
