#include <algorithm>
#include <random>

#include "bench.h"
#include "options.h"
#include "packdot/language_model.h"
#include "support.h"

namespace packdot::cli {
namespace {

/// Several sequences that advance together from a cache of random tokens.
class Workload {
 public:
  Workload(LanguageModel& model, const Device& device, int sequences, int depth)
      : model_(model), device_(device), depth_(depth) {
    for (int i = 0; i < sequences; ++i) sequences_.push_back(model.new_sequence());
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

}  // namespace

void bench_model_command(Arguments& arguments) {
  constexpr double kMostTokens = 1 << 24;
  constexpr int kWarmUpSteps = 4;
  int prompt = 512;
  int steps = 128;
  int depth = 0;
  int verified = 0;
  int repetitions = 3;
  ModelOptions options;
  ModelArguments model_arguments(arguments, ModelUse::Logits);
  arguments.add("-p,--prompt", &prompt, "Tokens to prefill; 0 skips that").range(0, kMostTokens);
  arguments.add("-n,--steps", &steps, "Tokens to decode; 0 skips that").range(0, kMostTokens);
  arguments.add("-d,--depth", &depth, "Tokens in the cache beforehand").range(0, kMostTokens);
  arguments.add("-b,--sequences", &options.sequences, "Sequences in a batch").range(1);
  arguments
      .add("--batch-tokens", &options.batch_tokens,
           "Most tokens in one pass (default: 512, or more with experts)")
      .range(1);
  arguments
      .add("--verify", &verified,
           "Also time passes that verify this many tokens, as speculative decoding does")
      .range(2, 1 + DraftOptions::kMostTokens);
  arguments.add("-r,--repetitions", &repetitions, "Runs to take the median of").range(1, 1e6);
  Results results(arguments);
  arguments.parse();
  if (prompt == 0 && steps == 0) throw UsageError("with -p 0 and -n 0 there is nothing to time");
  if (verified > 0 && (steps == 0 || options.sequences > 1))
    throw UsageError("--verify times steps of one sequence: drop -n 0 and -b");

  options.context = depth + std::max(prompt, steps + verified);
  options.draft = {verified > 0 ? DraftSource::Ngram : DraftSource::None};
  const Device device = model_arguments.device.open();
  LanguageModel model = model_arguments.load(model_arguments.open(), device, options);
  const int most = std::min(model.batch_tokens(), 1 + (model.config().recurrent_layers > 0
                                                           ? DraftOptions::kMostRecurrentTokens
                                                           : DraftOptions::kMostTokens));
  check(verified <= most, "a pass of this model verifies at most {} tokens", most);
  Workload workload(model, device, options.sequences, depth);
  const auto tokens_per_second = [&](int tokens, int count) {
    workload.seconds(tokens, std::min(count, kWarmUpSteps));
    const double seconds = median_of(repetitions, [&] { return workload.seconds(tokens, count); });
    return static_cast<double>(options.sequences) * tokens * count / seconds;
  };

  std::vector<Field> fields = {
      {"model", "", model_arguments.name},
      {"device", "device", device.info().name},
      {"weight_gigabytes", "weights GB", 1e-9 * static_cast<double>(model.weight_bytes())},
      {"kv", "kv", model_arguments.cache.preset},
      {"sequences", "sequences", options.sequences},
      {"depth", "depth", depth}};
  // Routing that collapses onto a few experts would flatter the speed.
  const auto add_experts = [&](const char* key) {
    if (model.config().experts > 0) fields.push_back({key, "experts", model.mean_chosen_experts()});
  };
  if (prompt > 0) {
    fields.push_back({"prefill_tokens", "prefill", prompt});
    fields.push_back({"prefill_tokens_per_second", "tokens/s", tokens_per_second(prompt, 1)});
    add_experts("prefill_experts");
  }
  if (steps > 0) {
    fields.push_back({"decode_tokens", "decode", steps});
    fields.push_back({"decode_tokens_per_second", "tokens/s", tokens_per_second(1, steps)});
    add_experts("decode_experts");
  }
  if (verified > 0) {
    workload.seconds_to_verify(1, std::min(steps, kWarmUpSteps));
    workload.seconds_to_verify(verified, std::min(steps, kWarmUpSteps));
    const auto milliseconds = [&](int tokens) {
      return median_of(repetitions,
                       [&] { return 1e3 * workload.seconds_to_verify(tokens, steps) / steps; });
    };
    const double step = milliseconds(1), pass = milliseconds(verified);
    fields.push_back({"verify_tokens", "verify", verified});
    fields.push_back({"step_milliseconds", "", step});
    fields.push_back({"verify_milliseconds", "ms", pass});
    fields.push_back({"verify_steps", "steps", pass / step});
  }
  results.print(fields);
}

}  // namespace packdot::cli
