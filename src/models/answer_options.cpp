#include <algorithm>
#include <array>
#include <random>
#include <utility>

#include "core/check.h"
#include "families/declarations.h"
#include "io/sampling_keys.h"
#include "packdot/generate.h"

namespace packdot {
namespace {

/// What a model's metadata recommends.
AnswerOptions makers_options(const Metadata& metadata, AnswerOptions options) {
  using namespace sampling_keys;
  const Declarations keys(metadata, kPrefix);
  const auto read = [&](std::string_view key, auto& value) {
    using Number = std::remove_reference_t<decltype(value)>;
    const double stated = keys.number(key.substr(kPrefix.size())).value_or(value);
    check(std::abs(stated) <= INT32_MAX, "{} cannot be {}", key, stated);
    value = static_cast<Number>(stated);
  };
  SamplingOptions& sampling = options.sampling;
  read(kTemperature, sampling.temperature);
  read(kTopK, sampling.top_k);
  read(kTopP, sampling.top_p);
  read(kMinP, sampling.min_p);
  read(kRepetitionPenalty, sampling.repetition_penalty);
  read(kPresencePenalty, sampling.presence_penalty);
  read(kFrequencyPenalty, sampling.frequency_penalty);
  read(kPenaltyWindow, sampling.penalty_window);
  sampling.top_k = std::max(sampling.top_k, 0);  // other programs write -1 for all
  int max_tokens = 0;
  read(kMaxTokens, max_tokens);
  if (max_tokens > 0) options.generation.max_tokens = max_tokens;
  if (const auto* stop = metadata.texts(kStop)) options.generation.stop = *stop;
  for (const int64_t id : metadata.integers(kSuppressed).value_or(std::vector<int64_t>())) {
    if (std::in_range<Token>(id)) sampling.suppressed.push_back(static_cast<Token>(id));
  }
  // The last three only tune samplers that have to be off.
  keys.ignore({kStop.substr(kPrefix.size()), "mirostat_eta", "mirostat_tau", "xtc_threshold"});
  keys.expect_no_others();
  return options;
}

void warn_of_idle_choices(const AnswerChoices& choices, const SamplingOptions& sampling) {
  const Sampler sampler(sampling);
  // A value that turns its step off asks for nothing.
  for (const auto& [asked, name] : {std::pair(choices.temperature.value_or(0) > 0, "--temp"),
                                    {choices.top_k.value_or(0) > 1, "--top-k"},
                                    {choices.top_p.value_or(1) < 1, "--top-p"},
                                    {choices.min_p.value_or(0) > 0, "--min-p"},
                                    {choices.seed.has_value(), "--seed"}}) {
    if (!asked || !sampler.is_greedy()) continue;
    warn("{} does nothing with {}, which always takes the likeliest token", name,
         sampling.temperature == 0 ? "a temperature of 0" : "a top-k of 1");
  }
  if (choices.penalty_window.value_or(0) != 0 && !sampler.penalizes())
    warn("--penalty-window does nothing without a penalty");
}

}  // namespace

AnswerOptions answer_options(const Metadata& metadata, const AnswerChoices& choices) {
  AnswerOptions options;
  if (choices.neutral) options.sampling = {.temperature = 1, .top_k = 0, .top_p = 1, .min_p = 0};
  try {
    if (!choices.ignore_model) options = makers_options(metadata, options);
  } catch (const Error& error) {
    fail("{}; --ignore-model-sampling leaves out the sampling settings of the model's makers",
         error.what());
  }
  const auto choose = [](const auto& choice, auto& value) {
    if (choice) value = *choice;
  };
  SamplingOptions& sampling = options.sampling;
  choose(choices.temperature, sampling.temperature);
  choose(choices.top_k, sampling.top_k);
  choose(choices.top_p, sampling.top_p);
  choose(choices.min_p, sampling.min_p);
  choose(choices.repetition_penalty, sampling.repetition_penalty);
  choose(choices.presence_penalty, sampling.presence_penalty);
  choose(choices.frequency_penalty, sampling.frequency_penalty);
  choose(choices.penalty_window, sampling.penalty_window);
  choose(choices.max_tokens, options.generation.max_tokens);
  choose(choices.stop, options.generation.stop);
  sampling.seed = choices.seed ? *choices.seed : std::random_device()();
  warn_of_idle_choices(choices, sampling);
  return options;
}

Question chat_question(const Prompts& prompts, std::span<const ChatMessage> messages,
                       const ChatOptions& options, const AnswerChoices& choices) {
  auto [sampling, generation] = answer_options(prompts.sampling(), choices);
  ChatPrompt prompt = prompts.chat().prepare(messages, options);
  generation.format = std::move(prompt.format);
  generation.constraint = prompts.grammars().compile(prompt.grammar);
  return {std::move(prompt.tokens), std::move(sampling), std::move(generation)};
}

}  // namespace packdot
