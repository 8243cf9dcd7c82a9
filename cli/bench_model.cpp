#include <algorithm>

#include "bench.h"
#include "options.h"
#include "packdot/language_model.h"
#include "support.h"
#include "workload.h"

namespace packdot::cli {

void bench_model_command(Arguments& arguments) {
  constexpr double kMostTokens = 1 << 24;
  constexpr int kWarmUpSteps = 4;
  int prompt = 512;
  int steps = 128;
  int depth = 0;
  int verified = 0;
  int repetitions = 3;
  ModelOptions options;
  ModelArguments model_arguments(arguments, ModelUse::Logits,
                                 "A LoRA adapter; the sequences take several in turn");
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
  LanguageModel model = [&] {
    const Checkpoint checkpoint = model_arguments.open_with({});
    for (const Lora& lora : model_arguments.lora.loras()) {
      options.adapters.push_back(open_adapter(lora, checkpoint));
      options.adapters.back().name = std::to_string(options.adapters.size());
    }
    return model_arguments.load(checkpoint, device, options);
  }();
  const int most = std::min(model.batch_tokens(), 1 + (model.config().recurrent_layers > 0
                                                           ? DraftOptions::kMostRecurrentTokens
                                                           : DraftOptions::kMostTokens));
  check(verified <= most, "a pass of this model verifies at most {} tokens", most);
  Workload workload(model, model.device(), options.sequences, depth, options.adapters);
  const auto tokens_per_second = [&](int tokens, int count) {
    workload.seconds(tokens, std::min(count, kWarmUpSteps));
    const double seconds = median_of(repetitions, [&] { return workload.seconds(tokens, count); });
    return static_cast<double>(options.sequences) * tokens * count / seconds;
  };

  std::vector<Field> fields = {
      {"model", "", model_arguments.name},
      {"device", "device", model.device().info().name},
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
