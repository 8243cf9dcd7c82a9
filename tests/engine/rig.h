#pragma once

#include <gtest/gtest.h>

#include "engine/batcher.h"
#include "engine/requests.h"
#include "models/logits.h"

namespace packdot {

/// Takes jobs through a batcher, a step at a time, and checks them against a model of its own.
class Rig {
 public:
  Rig(const Checkpoint& model, const Device& device, const EngineOptions& options,
      bool runs_ahead = true)
      : batcher(model, device, options, runs_ahead),
        alone_(model, device, {.context = batcher.options().context, .kv = options.kv}),
        tokenizer_(model.metadata),
        bound_(device.info().name.starts_with("cuda") || options.kv.window > 0 ? 0.06F
                                                                               : kFloatBound) {}

  size_t add(const Request& request) {
    const auto job = std::make_shared<Job>(request, tokenizer_, batcher.options().context);
    prompts_.push_back(request.prompt);
    replies.emplace_back(job->channel());
    batcher.add(job);
    return replies.size() - 1;
  }

  Response finish(size_t index) {
    while (batcher.step()) {
    }
    EXPECT_TRUE(replies[index].wait_until_done(std::chrono::seconds(0)));
    Response response = replies[index].take();
    expect_right(prompts_[index], response);
    return response;
  }

  Response run(const Request& request) { return finish(add(request)); }

  Batcher batcher;
  std::vector<Reply> replies;

 private:
  void expect_right(const std::vector<Token>& prompt, const Response& response) {
    std::vector<ScoredToken> scored = response.prompt_logprobs;
    scored.insert(scored.end(), response.logprobs.begin(), response.logprobs.end());
    const std::vector<Token> all = joined(prompt, response.tokens);
    const Logits logits = run_alone(alone_, all);
    size_t position = prompt.size() - response.prompt_logprobs.size();
    for (const auto& [token, logprob, alternatives] : scored) {
      ASSERT_EQ(token, all[position]);
      const std::span<const float> row = rows(logits, position++ - 1);
      double sum = 0;
      for (const float logit : row) sum += std::exp(logit);
      ASSERT_NEAR(logprob, row[token] - std::log(sum), bound_) << "at " << position;
      ASSERT_EQ(alternatives.size(), 2);
      ASSERT_NEAR(alternatives[0].logprob, std::ranges::max(row) - std::log(sum), bound_);
    }
    EXPECT_EQ(position, all.size());
  }

  LanguageModel alone_;
  Tokenizer tokenizer_;
  float bound_;
  std::vector<std::vector<Token>> prompts_;
};

}  // namespace packdot
