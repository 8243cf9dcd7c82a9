// /v1/completions.
#include <algorithm>

#include "choice_writer.h"
#include "support.h"

namespace packdot::server {
namespace {

/// OpenAI's, which is only that of this endpoint.
constexpr int kDefaultTokens = 16;

class CompletionWriter final : public ChoiceWriter {
 public:
  CompletionWriter(const Json& body, const Service& service, std::span<const Request> requests)
      : ChoiceWriter({"cmpl-", "text_completion", "text_completion"}, body, service, requests),
        has_logprobs_(requests[0].logprobs.has_value()) {
    for (const Request& request : requests)
      progress_.push_back({is_set(body["echo"]) ? request.prompt : std::vector<Token>()});
  }

 private:
  struct Progress {
    std::vector<Token> echo;  ///< until it is written
    int64_t characters = 0;
  };

  Value choice(size_t index, const Response& next, const Response& so_far,
               bool /*streams*/) override {
    if (next.tokens.empty() && !next.done) return {};
    Progress& progress = progress_[index];
    std::string text;
    Value logprobs;
    if (has_logprobs_) {
      for (const char* key : {"tokens", "token_logprobs", "top_logprobs", "text_offset"})
        logprobs[key] = Value::array();
    }
    if (const std::vector<Token> echo = std::exchange(progress.echo, {}); !echo.empty()) {
      const bool starts = echo[0] == tokenizer().start_token();
      text = tokenizer().decode(std::span(echo).subspan(starts ? 1 : 0));
      if (has_logprobs_) add_token(echo[0], {}, {}, !starts, progress, logprobs);
      add_scored(so_far.prompt_logprobs, progress, logprobs);
    }
    // The end token is among them: scorers drop the last one, whatever it is.
    add_scored(next.logprobs, progress, logprobs);
    return {{"text", text + next.text}, {"logprobs", std::move(logprobs)}};
  }

  void add_scored(std::span<const ScoredToken> all, Progress& progress, Value& logprobs) const {
    for (const auto& [token, logprob, alternatives] : all) {
      Value top = Value::object();
      for (const TokenLogprob& other : alternatives)
        top.emplace(spelling(other.token), other.logprob);
      top.emplace(spelling(token), logprob);
      add_token(token, logprob, std::move(top), true, progress, logprobs);
    }
  }

  void add_token(Token token, Value logprob, Value top, bool shown, Progress& progress,
                 Value& logprobs) const {
    logprobs["tokens"].push_back(spelling(token));
    logprobs["token_logprobs"].push_back(std::move(logprob));
    logprobs["top_logprobs"].push_back(std::move(top));
    logprobs["text_offset"].push_back(progress.characters);
    const auto starts_character = [](unsigned char byte) { return (byte & 0xC0) != 0x80; };
    if (shown)
      progress.characters += std::ranges::count_if(tokenizer().bytes(token), starts_character);
  }

  bool has_logprobs_;
  std::vector<Progress> progress_;
};

}  // namespace

Call completions(const Json& body, const Service& service) {
  refuse_fields(body, {"suffix"});
  check(!body["best_of"] || body["best_of"].as<int>() == body["n"].maybe<int>().value_or(1),
        "best_of is not supported");
  Request request = read_request(body, service, body["max_tokens"], body["stop"]);
  if (!body["max_tokens"]) request.generation.max_tokens = kDefaultTokens;
  request.generation.continues = true;
  request.generation.constraint =
      service.engine.prompts().grammars().compile(read_response_format(body["response_format"]));
  request.logprobs = body["logprobs"].maybe<int>();
  if (request.logprobs && is_set(body["echo"])) request.score_from = 1;

  Call call = {.stream = is_set(body["stream"])};
  for (std::vector<Token>& prompt :
       read_prompts(body["prompt"], service, {.start = true, .control = true})) {
    set_prompt(request, std::move(prompt), service);
    add_choices(request, body, call.requests);
  }
  call.writer = std::make_unique<CompletionWriter>(body, service, call.requests);
  return call;
}

}  // namespace packdot::server
