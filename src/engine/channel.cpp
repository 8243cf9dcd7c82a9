#include "engine/channel.h"

#include <utility>

namespace packdot {

void Response::append(const Response& next) {
  const auto extend = [&](auto member) {
    (this->*member).insert((this->*member).end(), (next.*member).begin(), (next.*member).end());
  };
  extend(&Response::text);
  extend(&Response::tokens);
  extend(&Response::reasoning);
  extend(&Response::tool_calls);
  extend(&Response::logprobs);
  extend(&Response::prompt_logprobs);
  extend(&Response::embedding);
  reasoning_tokens += next.reasoning_tokens;
  reused_tokens = std::max(reused_tokens, next.reused_tokens);
  if (done || !next.done) return;
  done = true;
  reason = next.reason;
  stop = next.stop;
  prefill_tokens = next.prefill_tokens;
  prefill_seconds = next.prefill_seconds;
  decode_steps = next.decode_steps;
  decode_seconds = next.decode_seconds;
  drafted_tokens = next.drafted_tokens;
  accepted_tokens = next.accepted_tokens;
}

void Channel::send(const Response& next) {
  const std::scoped_lock lock(mutex_);
  pending_.append(next);
  done_ = next.done;
  announce();
}

void Channel::fail(std::exception_ptr error) {
  const std::scoped_lock lock(mutex_);
  error_ = std::move(error);
  done_ = true;
  announce();
}

void Channel::announce() {
  if (done_) ended_.notify_all();
  if (std::exchange(fresh_, true)) return;
  came_.notify_all();
  if (notify_) notify_();
}

bool Channel::wait(bool until_done, std::optional<std::chrono::nanoseconds> timeout) {
  std::unique_lock lock(mutex_);
  std::condition_variable& event = until_done ? ended_ : came_;
  const auto ready = [&] { return done_ || (fresh_ && !until_done); };
  if (timeout) return event.wait_for(lock, *timeout, ready);
  event.wait(lock, ready);
  return true;
}

Reply& Reply::operator=(Reply&& other) noexcept {
  const Reply old(std::exchange(channel_, std::move(other.channel_)));
  return *this;
}

Reply::~Reply() {
  if (!channel_) return;
  cancel();
  const std::scoped_lock lock(channel_->mutex_);
  channel_->notify_ = nullptr;
}

Response Reply::take() {
  const std::scoped_lock lock(channel_->mutex_);
  if (channel_->error_) std::rethrow_exception(channel_->error_);
  channel_->fresh_ = false;
  Response taken = std::exchange(channel_->pending_, {});
  channel_->pending_.done = taken.done;
  channel_->pending_.reason = taken.reason;
  return taken;
}

bool Reply::wait(std::optional<std::chrono::nanoseconds> timeout) const {
  return channel_->wait(false, timeout);
}

bool Reply::wait_until_done(std::optional<std::chrono::nanoseconds> timeout) const {
  return channel_->wait(true, timeout);
}

Response Reply::get() {
  wait_until_done();
  return take();
}

void Reply::cancel() { channel_->cancelled_ = true; }

}  // namespace packdot
