#pragma once

#include <string_view>

// How a model's makers want it sampled, in metadata. The first six keys are llama.cpp's.
namespace packdot::sampling_keys {

constexpr std::string_view kPrefix = "general.sampling.";

constexpr std::string_view kTemperature = "general.sampling.temp";
constexpr std::string_view kTopK = "general.sampling.top_k";
constexpr std::string_view kTopP = "general.sampling.top_p";
constexpr std::string_view kMinP = "general.sampling.min_p";
constexpr std::string_view kRepetitionPenalty = "general.sampling.penalty_repeat";
constexpr std::string_view kPenaltyWindow = "general.sampling.penalty_last_n";
constexpr std::string_view kPresencePenalty = "general.sampling.penalty_present";
constexpr std::string_view kFrequencyPenalty = "general.sampling.penalty_freq";
constexpr std::string_view kStop = "general.sampling.stop";
constexpr std::string_view kMaxTokens = "general.sampling.max_tokens";
constexpr std::string_view kSuppressed = "tokenizer.ggml.suppress_tokens";

}  // namespace packdot::sampling_keys
