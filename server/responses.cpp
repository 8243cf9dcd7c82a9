// OpenAI's /v1/responses. Nothing is stored, so a request holds its whole conversation.
#include "settings.h"
#include "support.h"

namespace packdot::server {
namespace {

class ResponseWriter final : public BlockWriter {
 public:
  ResponseWriter(const Json& body, const Service& service, int64_t prompt_tokens)
      : prompt_tokens_(prompt_tokens),
        head_{{"id", new_id("resp_")},
              {"object", "response"},
              {"created_at", seconds_now()},
              {"model", service.options.model},
              {"status", "in_progress"},
              {"store", false},
              {"error", nullptr},
              {"incomplete_details", nullptr},
              {"output", Value::array()},
              {"usage", nullptr},
              {"parallel_tool_calls", true},
              {"tool_choice", "auto"},
              {"tools", Value::array()}} {
    for (const char* key : {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls",
                            "reasoning", "temperature", "text", "tool_choice", "tools", "top_p"}) {
      // The other kind of object is quick to parse however many keys it has, and sorts them.
      if (body[key]) head_[key] = nlohmann::json::parse(body[key].dump());
    }
  }

  Value whole(std::span<const Response> all) override {
    return finished(all[0], blocks_of(all[0]));
  }

  std::string begin() override {
    const std::string created = numbered("created", {{"response", head_}});
    return created + numbered("in_progress", {{"response", head_}});
  }

  std::string end(std::span<const Response> all) override {
    return numbered(ran_out(all[0]) ? "incomplete" : "completed",
                    {{"response", finished(all[0], blocks())}});
  }

  std::string failure(const Value& error) override {
    head_["status"] = "failed";
    head_["error"] = {{"code", "server_error"}, {"message", error["error"]["message"]}};
    return numbered("failed", {{"response", head_}});
  }

 private:
  static std::string_view stem_of(Kind kind) {
    return kind == Kind::Text        ? "output_text"
           : kind == Kind::Reasoning ? "reasoning_text"
                                     : "function_call_arguments";
  }

  static Value part_of(const Block& block) {
    Value part = {{"type", stem_of(block.kind)}, {"text", block.text}};
    if (block.kind == Kind::Text) part["annotations"] = Value::array();
    return part;
  }

  Value item_of(const Block& block, size_t index, bool done) const {
    Value item = {{"id", fmt::format("{}_{}", items_, index)},
                  {"status", done ? "completed" : "in_progress"}};
    if (block.kind == Kind::Call) {
      item.update({{"type", "function_call"},
                   {"call_id", block.id},
                   {"name", block.name},
                   {"arguments", block.text}});
      return item;
    }
    item.update(block.kind == Kind::Text
                    ? Value{{"type", "message"}, {"role", "assistant"}}
                    : Value{{"type", "reasoning"}, {"summary", Value::array()}});
    item["content"] = done ? Value::array({part_of(block)}) : Value::array();
    return item;
  }

  Value finished(const Response& response, const std::vector<Block>& blocks) const {
    Value value = head_;
    for (size_t i = 0; i < blocks.size(); ++i)
      value["output"].push_back(item_of(blocks[i], i, true));
    value["status"] = ran_out(response) ? "incomplete" : "completed";
    if (ran_out(response)) value["incomplete_details"] = {{"reason", "max_output_tokens"}};
    value["usage"] = {{"input_tokens", prompt_tokens_},
                      {"input_tokens_details", {{"cached_tokens", response.reused_tokens}}},
                      {"output_tokens", response.tokens.size()},
                      {"output_tokens_details", {{"reasoning_tokens", response.reasoning_tokens}}},
                      {"total_tokens", prompt_tokens_ + std::ssize(response.tokens)}};
    return value;
  }

  std::string numbered(std::string_view type, Value data) {
    data["type"] = fmt::format("response.{}", type);
    data["sequence_number"] = events_++;
    return named_event(data);
  }

  std::string about_item(std::string_view type, const Block& block, bool done) {
    const size_t index = blocks().size() - 1;
    return numbered(type, {{"output_index", index}, {"item", item_of(block, index, done)}});
  }

  std::string about_content(std::string_view type, const Block& block, Value data) {
    const size_t index = blocks().size() - 1;
    data.update({{"item_id", fmt::format("{}_{}", items_, index)}, {"output_index", index}});
    if (block.kind != Kind::Call) data["content_index"] = 0;
    if (type.starts_with("output_text")) data["logprobs"] = Value::array();
    return numbered(type, std::move(data));
  }

  std::string open(const Block& block) override {
    std::string events = about_item("output_item.added", block, false);
    if (block.kind != Kind::Call)
      events += about_content("content_part.added", block, {{"part", part_of(block)}});
    return events;
  }

  std::string extend(const Block& block, const std::string& more) override {
    return about_content(fmt::format("{}.delta", stem_of(block.kind)), block, {{"delta", more}});
  }

  std::string close(const Block& block) override {
    const bool call = block.kind == Kind::Call;
    std::string events = about_content(fmt::format("{}.done", stem_of(block.kind)), block,
                                       call ? Value{{"name", block.name}, {"arguments", block.text}}
                                            : Value{{"text", block.text}});
    if (!call) events += about_content("content_part.done", block, {{"part", part_of(block)}});
    return events + about_item("output_item.done", block, true);
  }

  int64_t prompt_tokens_;
  Value head_;
  std::string items_ = new_id("item_");
  int64_t events_ = 0;
};

/// The reasoning, the text and the calls of one answer are items of their own, but one message.
void add_item(const Json& item, std::vector<ChatMessage>& messages) {
  const auto answer = [&]() -> ChatMessage& {
    if (messages.empty() || messages.back().role != "assistant") messages.push_back({"assistant"});
    return messages.back();
  };
  const std::string type = item["type"].maybe<std::string>().value_or("message");
  if (type == "message") {
    const std::string role = item["role"].text();
    check(static_cast<bool>(item["content"]), "a message has no content");
    const std::string text = text_of_parts(item["content"], {"input_text", "output_text"});
    if (role != "assistant") return messages.push_back({role, text});
    std::string& content = answer().content;
    content.append(content.empty() ? "" : "\n").append(text);
  } else if (type == "reasoning") {
    answer().reasoning += text_of_parts(item["content"], {"reasoning_text"});
  } else if (type == "function_call") {
    answer().tool_calls.push_back(
        {item["call_id"].text(), item["name"].text(), item["arguments"].text()});
  } else {
    check(type == "function_call_output", "input of the type {:.100} is not supported", type);
    messages.push_back({.role = "tool",
                        .content = text_of_parts(item["output"], {"input_text"}),
                        .tool_call_id = item["call_id"].text()});
  }
}

}  // namespace

Call responses(const Json& body, const Service& service) {
  refuse_fields(body,
                {"background", "conversation", "previous_response_id", "prompt", "top_logprobs"});
  std::vector<ChatMessage> all;
  if (body["instructions"]) all.push_back({"system", body["instructions"].text()});
  if (body["input"].is(Json::Kind::List)) {
    for (const Json& item : body["input"].items()) add_item(item, all);
  } else {
    all.push_back({"user", body["input"].text()});
  }
  ChatOptions options = read_chat_options(body);
  if (const Json format = body["text"]["format"]) options.grammar = read_response_format(format);
  if (const Json effort = body["reasoning"]["effort"]) set_reasoning_effort(options, effort.text());

  Call call = {.requests = {read_request(body, service, body["max_output_tokens"], body["stop"])},
               .stream = is_set(body["stream"])};
  set_chat(call.requests[0], prepare_chat(all, options, service), service);
  call.writer =
      std::make_unique<ResponseWriter>(body, service, std::ssize(call.requests[0].prompt));
  return call;
}

}  // namespace packdot::server
