// /v1/chat/completions and /tokenize.
#include "choice_writer.h"
#include "support.h"

namespace packdot::server {
namespace {

class ChatWriter final : public ChoiceWriter {
 public:
  ChatWriter(const Json& body, const Service& service, std::span<const Request> requests)
      : ChoiceWriter({"chatcmpl-", "chat.completion", "chat.completion.chunk"}, body, service,
                     requests),
        has_logprobs_(requests[0].logprobs.has_value()) {}

 private:
  Value choice(size_t /*index*/, const Response& next, const Response& so_far,
               bool streams) override {
    Value message = Value::object();
    if (next.tokens.size() == so_far.tokens.size())
      message = {{"role", "assistant"}, {"content", ""}};
    if (!next.text.empty()) message["content"] = next.text;
    if (!streams && next.text.empty() && !next.tool_calls.empty()) message["content"] = nullptr;
    if (!next.reasoning.empty()) message["reasoning_content"] = next.reasoning;
    size_t number = so_far.tool_calls.size() - next.tool_calls.size();
    for (const ToolCall& call : next.tool_calls) {
      Value& added = message["tool_calls"].emplace_back(
          Value{{"id", call.id},
                {"type", "function"},
                {"function", {{"name", call.name}, {"arguments", call.arguments}}}});
      if (streams) added["index"] = number++;
    }
    if (message.empty() && !next.done && !has_logprobs_) return {};
    return {{streams ? "delta" : "message", std::move(message)}, {"logprobs", logprobs_of(next)}};
  }

  Value entry_of(Token token, float logprob) const {
    const std::string_view bytes = tokenizer().bytes(token);
    return {{"token", spelling(token)},
            {"logprob", logprob},
            {"bytes", std::vector<unsigned char>(bytes.begin(), bytes.end())}};
  }

  Value logprobs_of(const Response& next) const {
    if (!has_logprobs_) return {};
    Value content = Value::array();
    for (const auto& [token, logprob, alternatives] :
         std::span(next.logprobs).first(next.tokens.size())) {
      Value& top = content.emplace_back(entry_of(token, logprob))["top_logprobs"] = Value::array();
      for (const TokenLogprob& other : alternatives)
        top.push_back(entry_of(other.token, other.logprob));
    }
    return {{"content", std::move(content)}};
  }

  bool has_logprobs_;
};

ChatPrompt read_chat(const Json& body, const Service& service) {
  refuse_fields(body, {"audio", "function_call", "functions", "web_search_options"});
  return prepare_chat(read_messages(body["messages"]), read_chat_options(body), service);
}

}  // namespace

Call chat_completions(const Json& body, const Service& service) {
  const Json limit = body[body["max_completion_tokens"] ? "max_completion_tokens" : "max_tokens"];
  Request request = read_request(body, service, limit, body["stop"]);
  if (is_set(body["logprobs"])) {
    request.logprobs = body["top_logprobs"].maybe<int>().value_or(0);
  } else {
    check(body["top_logprobs"].maybe<int>().value_or(0) == 0, "top_logprobs needs logprobs");
  }
  set_chat(request, read_chat(body, service), service);
  Call call = {.stream = is_set(body["stream"])};
  add_choices(request, body, call.requests);
  call.writer = std::make_unique<ChatWriter>(body, service, call.requests);
  return call;
}

Value tokenize(const Json& body, const Service& service) {
  const bool whole = body["add_special_tokens"].maybe<bool>().value_or(true);
  const std::vector<Token> tokens = body["messages"]
                                        ? read_chat(body, service).tokens
                                        : service.engine.prompts().tokenizer().encode(
                                              body[body["content"] ? "content" : "prompt"].text(),
                                              {.start = whole, .control = true, .end = whole});
  return {{"count", tokens.size()},
          {"max_model_len", service.engine.options().context},
          {"tokens", tokens}};
}

}  // namespace packdot::server
