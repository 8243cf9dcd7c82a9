#pragma once

#include <memory>
#include <vector>

#include "core/stopwatch.h"
#include "engine/channel.h"
#include "models/answer.h"
#include "models/batch_sampler.h"
#include "models/draft/speculator.h"
#include "models/draft/verification.h"

namespace packdot {

/// What the Scheduler knows of a request. The *prediction* at a position is the model's output for
/// the token there. Answering, scoring and embedding differ only in which ones they need.
struct Task {
  /// How many tokens a pass could reach.
  int64_t reach() const {
    return std::min<int64_t>(std::ssize(tokens) + (drawn_row >= 0 ? 1 : 0), end);
  }

  std::vector<Token> tokens;  ///< the prompt, and the answer so far
  int64_t prompt_tokens = 0;
  int adapter = 0;  ///< as in AdapterChoices
  /// The predictions from here to `end` are still to be launched.
  int64_t next_prediction = 0;
  int64_t end = 0;
  /// The row of the pass in flight that draws its next token, if there is one.
  int32_t drawn_row = -1;

  std::unique_ptr<SequenceCache> cache;  ///< while it runs
  std::optional<int64_t> reused_tokens;  ///< when it first ran
  int64_t branch = 0;  ///< where it parts from a cached prefix that could not be forked there
  int deferrals = 0;
};

/// A request within the engine: what becomes of its predictions.
class Job : public Task {
 public:
  /// Refuses a bad request.
  Job(Request request, const Tokenizer& tokenizer, int context);

  const std::shared_ptr<Channel>& channel() const { return channel_; }
  bool embeds() const { return pooling_ != Pooling::None; }
  /// Whether the prediction at `position` picks a token of the answer.
  bool draws_at(int64_t position) const { return !embeds() && position + 1 >= prompt_tokens; }
  bool has_ended() const { return ended_; }
  bool is_cancelled() const { return channel_->is_cancelled() || answer_.is_cancelled(); }

  /// Adds the row for a prediction. It needs all tokens up to `position`.
  void ask(BatchSampler& sampler, int64_t position);
  /// Both take one prediction, in order. The last one ends the job.
  void receive(int64_t position, Draws& draws, int64_t row);
  void receive(int64_t position, std::span<const float> hidden);

  /// What a Speculator needs of it.
  Speculation speculation();
  /// These two stand for `ask` and `receive` in a pass with drafts, which end its tokens meanwhile.
  /// The second takes back those that are rejected, and returns how many are left.
  Verification ask_to_verify(BatchSampler& sampler, int64_t drafts);
  int64_t receive(const Verification& verification, Draws& draws, int64_t drafts);

  /// Sends what it has received.
  void flush();

  void finish(StopReason reason);
  void fail(std::exception_ptr error);

 private:
  std::shared_ptr<Channel> channel_;
  Answer answer_;
  Sampler sampler_;
  int alternatives_;  ///< -1 without log-probabilities
  Pooling pooling_;
  std::vector<double> pooled_;
  DraftRecord record_;
  int64_t drafted_ = 0;
  int64_t accepted_ = 0;
  Response unsent_;
  Stopwatch stopwatch_;
  std::optional<double> prefill_seconds_;
  bool ended_ = false;
};

}  // namespace packdot
