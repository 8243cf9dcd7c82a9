// Anthropic's /v1/messages and /v1/messages/count_tokens.
#include "settings.h"
#include "support.h"

namespace packdot::server {
namespace {

class MessageWriter final : public BlockWriter {
 public:
  MessageWriter(std::string model, int64_t prompt_tokens)
      : model_(std::move(model)), prompt_tokens_(prompt_tokens) {}

  Value whole(std::span<const Response> all) override {
    Value value = message(all[0]);
    for (const Block& block : blocks_of(all[0])) value["content"].push_back(content_of(block));
    return value;
  }

  std::string begin() override {
    return named_event({{"type", "message_start"}, {"message", message({})}});
  }

  std::string end(std::span<const Response> all) override {
    const Value last = message(all[0]);
    return named_event(
               {{"type", "message_delta"},
                {"delta",
                 {{"stop_reason", last["stop_reason"]}, {"stop_sequence", last["stop_sequence"]}}},
                {"usage", last["usage"]}}) +
           named_event({{"type", "message_stop"}});
  }

  std::string failure(const Value& error) override { return named_event(error); }

 private:
  static Value content_of(const Block& block) {
    if (block.kind == Kind::Text) return {{"type", "text"}, {"text", block.text}};
    if (block.kind == Kind::Reasoning)
      return {{"type", "thinking"}, {"thinking", block.text}, {"signature", ""}};
    return {{"type", "tool_use"},
            {"id", block.id},
            {"name", block.name},
            {"input", block.text.empty() ? Value::object() : Value::parse(block.text)}};
  }

  static Value stop_reason_of(const Response& response) {
    if (!response.done) return {};
    if (response.reason == StopReason::ContextFull) return "model_context_window_exceeded";
    if (ran_out(response)) return "max_tokens";
    if (!response.tool_calls.empty()) return "tool_use";
    return response.reason == StopReason::StopString ? "stop_sequence" : "end_turn";
  }

  /// Without its content.
  Value message(const Response& response) const {
    return {{"id", id_},
            {"type", "message"},
            {"role", "assistant"},
            {"model", model_},
            {"content", Value::array()},
            {"stop_reason", stop_reason_of(response)},
            {"stop_sequence", response.stop.empty() ? Value() : Value(response.stop)},
            {"usage",
             {{"input_tokens", prompt_tokens_ - response.reused_tokens},
              {"cache_creation_input_tokens", 0},
              {"cache_read_input_tokens", response.reused_tokens},
              {"output_tokens", response.tokens.size()}}}};
  }

  std::string open(const Block& block) override {
    return named_event({{"type", "content_block_start"},
                        {"index", blocks().size() - 1},
                        {"content_block", content_of(block)}});
  }

  std::string extend(const Block& block, const std::string& more) override {
    const Value delta = block.kind == Kind::Text ? Value{{"type", "text_delta"}, {"text", more}}
                        : block.kind == Kind::Reasoning
                            ? Value{{"type", "thinking_delta"}, {"thinking", more}}
                            : Value{{"type", "input_json_delta"}, {"partial_json", more}};
    return named_event(
        {{"type", "content_block_delta"}, {"index", blocks().size() - 1}, {"delta", delta}});
  }

  std::string close(const Block& /*block*/) override {
    return named_event({{"type", "content_block_stop"}, {"index", blocks().size() - 1}});
  }

  std::string id_ = new_id("msg_");
  std::string model_;
  int64_t prompt_tokens_;
};

/// The results of tools become messages of their own, before the rest.
void add_turn(const Json& turn, std::vector<ChatMessage>& messages) {
  ChatMessage message = {turn["role"].text()};
  check(message.role == "user" || message.role == "assistant" || message.role == "system",
        "a message's role must be user, assistant or system, not {:.100}", message.role);
  const Json content = turn["content"];
  if (!content.is(Json::Kind::List)) return messages.push_back({message.role, content.text()});
  const size_t before = messages.size();
  for (const Json& block : content.items()) {
    const std::string type = block["type"].text();
    if (type == "text") {
      message.content.append(message.content.empty() ? "" : "\n").append(block["text"].text());
    } else if (type == "thinking") {
      message.reasoning += block["thinking"].text();
    } else if (type == "tool_use") {
      message.tool_calls.push_back(
          {block["id"].text(), block["name"].text(), block["input"].dump()});
    } else if (type == "tool_result") {
      messages.push_back({.role = "tool",
                          .content = (is_set(block["is_error"]) ? "Error: " : "") +
                                     text_of_parts(block["content"], {"text"}),
                          .tool_call_id = block["tool_use_id"].text()});
    } else {
      check(type == "redacted_thinking", "content of the type {:.100} is not supported, only text",
            type);
    }
  }
  if (messages.size() == before || !message.content.empty()) messages.push_back(std::move(message));
}

ChatOptions read_message_options(const Json& body) {
  ChatOptions options;
  for (const Json& tool : body["tools"].items()) {
    const std::string type = tool["type"].maybe<std::string>().value_or("custom");
    check(type == "custom", "tools of the type {:.100} are not supported, only custom ones", type);
    options.tools.push_back({tool["name"].text(),
                             tool["description"].maybe<std::string>().value_or(""),
                             tool["input_schema"].dump(), is_set(tool["strict"])});
  }
  const Json choice = body["tool_choice"];
  const std::string how = choice ? choice["type"].text() : "auto";
  check(how == "auto" || how == "any" || how == "none" || how == "tool",
        "tool_choice.type must be auto, any, none or tool");
  if (how == "any") options.tool_choice = ToolChoice::Required;
  if (how == "none") options.tool_choice = ToolChoice::None;
  if (how == "tool") options.required_tool = choice["name"].text();
  options.parallel_calls = !is_set(choice["disable_parallel_tool_use"]);

  const Json output = body["output_config"];
  if (output["effort"]) set_reasoning_effort(options, output["effort"].text());
  // In this API a model reasons only if it is asked to.
  options.enable_thinking = body["thinking"] && body["thinking"]["type"].text() != "disabled";
  options.grammar =
      read_response_format(output["format"] ? output["format"] : body["output_format"]);
  if (const Json variables = body["chat_template_kwargs"]) options.variables = variables.dump();
  return options;
}

/// A last message of the assistant's is the start of the answer, which then `continues`.
ChatPrompt read_conversation(const Json& body, const Service& service, bool& continues) {
  refuse_fields(body, {"container", "mcp_servers"});
  std::vector<ChatMessage> all;
  if (body["system"]) all.push_back({"system", text_of_parts(body["system"], {"text"})});
  check(!body["messages"].items().empty(), "there are no messages");
  for (const Json& turn : body["messages"].items()) add_turn(turn, all);
  continues = all.back().role == "assistant" && all.back().tool_calls.empty();
  ChatOptions options = read_message_options(body);
  options.continues = continues;
  ChatPrompt prompt =
      prepare_chat(std::span(all).first(all.size() - (continues ? 1 : 0)), options, service);
  if (!continues) return prompt;
  check(!prompt.grammar, "an answer whose start is given cannot also be constrained");
  const std::vector<Token> start = service.engine.prompts().tokenizer().encode(all.back().content);
  prompt.tokens.insert(prompt.tokens.end(), start.begin(), start.end());
  return prompt;
}

}  // namespace

Call messages(const Json& body, const Service& service) {
  Call call = {
      .requests = {read_request(body, service, body["max_tokens"], body["stop_sequences"])},
      .stream = is_set(body["stream"])};
  Request& request = call.requests[0];
  set_chat(request, read_conversation(body, service, request.generation.continues), service);
  call.writer = std::make_unique<MessageWriter>(service.options.model, std::ssize(request.prompt));
  return call;
}

Value count_tokens(const Json& body, const Service& service) {
  bool continues = false;
  return {{"input_tokens", read_conversation(body, service, continues).tokens.size()}};
}

}  // namespace packdot::server
