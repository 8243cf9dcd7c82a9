#include "settings.h"

#include <algorithm>
#include <charconv>

#include "support.h"

namespace packdot::server {
namespace {

constexpr int kMostChoices = 128;
constexpr size_t kMostPrompts = 2048;
/// In all the prompts and choices of a request.
constexpr size_t kMostPromptTokens = 1 << 24;
/// The engine's thread looks at these for every token.
constexpr size_t kMostStops = 32;
constexpr size_t kMostStopBytes = 256;
constexpr size_t kMostBiases = 4096;

std::map<Token, float> read_biases(const Json& given) {
  std::map<Token, float> biases;
  for (const auto& [key, value] : given.fields()) {
    Token token = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    check(end == key.data() + key.size() && error == std::errc(),
          "the keys of logit_bias must be token ids, not {:.40}", key);
    biases[token] = value.as<float>();
    check(biases.size() <= kMostBiases, "logit_bias has more than {} tokens", kMostBiases);
  }
  return biases;
}

std::optional<std::vector<std::string>> read_stops(const Json& given) {
  auto stops = given.maybe<std::vector<std::string>>();
  if (!stops) return stops;
  std::erase(*stops, "");
  const auto is_short = [](const std::string& stop) { return stop.size() <= kMostStopBytes; };
  check(stops->size() <= kMostStops && std::ranges::all_of(*stops, is_short),
        "there may be {} stop strings, of up to {} bytes", kMostStops, kMostStopBytes);
  return stops;
}

std::vector<Token> read_tokens(const Json& list) {
  std::vector<Token> tokens;
  for (const Json& token : list.items()) tokens.push_back(static_cast<Token>(token.integer(0)));
  return tokens;
}

}  // namespace

bool is_set(const Json& flag) { return flag && flag.as<bool>(); }

void refuse_fields(const Json& body, std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) {
    const std::string value = body[key].dump();
    check(std::ranges::count(std::array{"null", "false", "0", "\"\"", "[]", "{}"}, value) > 0,
          "{} is not supported", key);
  }
}

Request read_request(const Json& body, const Service& service, const Json& max_tokens,
                     const Json& stop) {
  refuse_fields(body, {"bad_words", "cache_salt", "chat_template", "continue_final_message",
                       "grammar", "guided_choice", "guided_grammar", "guided_json", "guided_regex",
                       "json_schema", "min_tokens", "prompt_logprobs", "stop_token_ids",
                       "structured_outputs", "truncate_prompt_tokens", "use_beam_search"});
  AnswerChoices choices = {.temperature = body["temperature"].maybe<float>(),
                           .top_p = body["top_p"].maybe<float>(),
                           .min_p = body["min_p"].maybe<float>(),
                           .seed = body["seed"].maybe<uint64_t>(),
                           .repetition_penalty = body["repetition_penalty"].maybe<float>(),
                           .presence_penalty = body["presence_penalty"].maybe<float>(),
                           .frequency_penalty = body["frequency_penalty"].maybe<float>(),
                           .stop = read_stops(stop),
                           .ignore_model = service.options.ignore_model_sampling,
                           .neutral = true};
  // Other servers take -1 for all tokens.
  if (body["top_k"]) choices.top_k = std::max<int>(static_cast<int>(body["top_k"].integer(-1)), 0);
  if (max_tokens) choices.max_tokens = max_tokens.integer(0, INT64_MAX);
  auto [sampling, generation] = answer_options(service.engine.prompts().sampling(), choices);
  sampling.logit_bias = read_biases(body["logit_bias"]);
  generation.ignore_end = is_set(body["ignore_eos"]);
  generation.allowed = read_tokens(body["allowed_token_ids"]);
  return {{{}, std::move(sampling), std::move(generation)}};
}

void set_prompt(Request& request, std::vector<Token> prompt, const Service& service) {
  const bool answers = request.pooling == Pooling::None && request.generation.max_tokens != 0;
  const int most = service.engine.options().context - (answers ? 1 : 0);
  if (std::ssize(prompt) > most) {
    // Agents shorten their history when they see these words, or this code.
    throw Refusal(400,
                  fmt::format("prompt is too long: {} tokens > {} maximum", prompt.size(), most),
                  "context_length_exceeded");
  }
  request.prompt = std::move(prompt);
}

ChatPrompt prepare_chat(std::span<const ChatMessage> messages, ChatOptions options,
                        const Service& service) {
  if (!options.enable_thinking) options.enable_thinking = service.options.thinking;
  return service.engine.prompts().chat().prepare(messages, options);
}

void set_chat(Request& request, ChatPrompt prompt, const Service& service) {
  set_prompt(request, std::move(prompt.tokens), service);
  request.generation.format = std::move(prompt.format);
  request.generation.constraint = service.engine.prompts().grammars().compile(prompt.grammar);
}

std::vector<std::vector<Token>> read_prompts(const Json& given, const Service& service,
                                             const EncodeOptions& options) {
  std::vector<Json> each = given.is(Json::Kind::List) ? given.items() : std::vector{given};
  if (each.empty() || each[0].is(Json::Kind::Number)) each = {given};
  check(each.size() <= kMostPrompts, "there may be {} prompts in a request", kMostPrompts);
  std::vector<std::vector<Token>> prompts;
  prompts.reserve(each.size());
  for (const Json& prompt : each) {
    prompts.push_back(prompt.is(Json::Kind::List)
                          ? read_tokens(prompt)
                          : service.engine.prompts().tokenizer().encode(prompt.text(), options));
  }
  return prompts;
}

void add_choices(const Request& request, const Json& body, std::vector<Request>& requests) {
  const size_t count = body["n"] ? body["n"].integer(1, kMostChoices) : 1;
  check(requests.size() + count <= kMostPrompts, "there may be {} choices in a request",
        kMostPrompts);
  size_t tokens = count * (request.prompt.size() + request.generation.allowed.size());
  for (const Request& each : requests)
    tokens += each.prompt.size() + each.generation.allowed.size();
  check(tokens <= kMostPromptTokens, "the choices of a request may have {} tokens of prompts",
        kMostPromptTokens);
  for (size_t choice = 0; choice < count; ++choice)
    requests.emplace_back(request).sampling.seed += choice;
}

std::string text_of_parts(const Json& content, std::initializer_list<std::string_view> types) {
  if (content.is(Json::Kind::Text)) return content.text();
  std::string text;
  for (const Json& part : content.items()) {
    const std::string type = part["type"].text();
    check(std::ranges::count(types, type) > 0,
          "content of the type {:.100} is not supported, only text", type);
    text.append(text.empty() ? "" : "\n").append(part["text"].text());
  }
  return text;
}

}  // namespace packdot::server
