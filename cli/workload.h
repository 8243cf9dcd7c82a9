#pragma once

#include <algorithm>
#include <random>
#include <span>
#include <vector>

#include "bench.h"
#include "packdot/language_model.h"

namespace packdot::cli {

/// Several sequences that advance together from a cache of random tokens.
class Workload {
 public:
  Workload(LanguageModel& model, const Device& device, int sequences, int depth,
           std::span<const Adapter> adapters = {})
      : model_(model), device_(device), depth_(depth) {
    for (int i = 0; i < sequences; ++i)
      sequences_.push_back(
          model.new_sequence(adapters.empty() ? "" : adapters[i % adapters.size()].name));
    if (depth > 0) advance(random_tokens(depth));
  }

  /// The time that `steps` steps take. The first gives each sequence `tokens` tokens, and each
  /// later one gives it the token that it has just predicted.
  double seconds(int tokens, int steps) {
    rewind();
    std::vector<Token> next = random_tokens(tokens);
    return seconds_of([&] {
      for (int step = 0; step < steps; ++step) next = advance(next);
    });
  }

  /// The same for passes that verify `tokens` of the first sequence. The drafts are random, so each
  /// pass takes them back.
  double seconds_to_verify(int tokens, int steps) {
    rewind();
    Sampler greedy({.temperature = 0});
    Sequence& sequence = sequences_.front();
    std::vector<Token> next = random_tokens(tokens);
    return seconds_of([&] {
      for (int step = 0; step < steps; ++step) {
        const Token picked = model_.verify(sequence, next, greedy).front();
        sequence.truncate(depth_ + step + 1);  // in case a draft was right
        next = random_tokens(tokens);
        next.front() = picked;
      }
    });
  }

 private:
  void rewind() {
    for (Sequence& sequence : sequences_) {
      sequence.truncate(depth_);
      // A cut inside a compressed page, or behind a window, leaves work that is no part of the
      // steps.
      model_.greedy({{{&sequence, {}, Predict::None}}});
    }
    device_.synchronize();
  }

  std::vector<Token> random_tokens(int each) {
    std::uniform_int_distribution<Token> any(0, model_.config().vocabulary - 1);
    std::vector<Token> tokens(sequences_.size() * each);
    std::ranges::generate(tokens, [&] { return any(random_); });
    return tokens;
  }

  /// Gives each sequence an equal share of `tokens`, and waits for their predictions.
  std::vector<Token> advance(std::span<const Token> tokens) {
    const size_t each = tokens.size() / sequences_.size();
    inputs_.clear();
    for (Sequence& sequence : sequences_) {
      inputs_.push_back({&sequence, tokens.subspan(inputs_.size() * each, each)});
    }
    return model_.greedy(inputs_);
  }

  LanguageModel& model_;
  const Device& device_;
  int depth_;
  std::vector<Sequence> sequences_;
  std::vector<ModelInput> inputs_;
  std::minstd_rand random_;
};

}  // namespace packdot::cli
