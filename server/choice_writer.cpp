#include "choice_writer.h"

#include "packdot/utf8.h"
#include "support.h"

namespace packdot::server {
namespace {

Value numbered(Value choice, size_t index, const Response& so_far) {
  choice["index"] = index;
  choice["finish_reason"] = !so_far.done                ? Value()
                            : ran_out(so_far)           ? Value("length")
                            : so_far.tool_calls.empty() ? Value("stop")
                                                        : Value("tool_calls");
  return choice;
}

}  // namespace

ChoiceWriter::ChoiceWriter(const Names& names, const Json& body, const Service& service,
                           std::span<const Request> requests)
    : names_(names),
      tokenizer_(service.engine.prompts().tokenizer()),
      id_(new_id(names.id)),
      model_(service.options.model),
      choices_(body["n"].maybe<int>().value_or(1)),
      streams_usage_(is_set(body["stream_options"]["include_usage"])) {
  for (size_t i = 0; i < requests.size(); i += choices_)
    prompt_tokens_ += std::ssize(requests[i].prompt);
}

Value ChoiceWriter::whole(std::span<const Response> all) {
  Value choices = Value::array();
  for (size_t i = 0; i < all.size(); ++i)
    choices.push_back(numbered(choice(i, all[i], all[i], false), i, all[i]));
  Value value = envelope(names_.object, std::move(choices));
  value["usage"] = usage(all);
  return value;
}

std::string ChoiceWriter::part(size_t index, const Response& next, const Response& so_far) {
  Value one = choice(index, next, so_far, true);
  if (one.is_null()) return {};
  return event(envelope(names_.chunk, Value::array({numbered(std::move(one), index, so_far)})));
}

std::string ChoiceWriter::end(std::span<const Response> all) {
  Value last = envelope(names_.chunk, Value::array());
  last["usage"] = usage(all);
  return (streams_usage_ ? event(last) : "") + "data: [DONE]\n\n";
}

std::string ChoiceWriter::spelling(Token token) const {
  const std::string_view bytes = tokenizer_.bytes(token);
  if (is_utf8(bytes)) return std::string(bytes);
  std::string escaped = "bytes:";
  for (const unsigned char byte : bytes) escaped += fmt::format("\\x{:02x}", byte);
  return escaped;
}

Value ChoiceWriter::envelope(std::string_view object, Value choices) const {
  Value value = {{"id", id_},
                 {"object", object},
                 {"created", created_},
                 {"model", model_},
                 {"usage", nullptr}};
  value["choices"] = std::move(choices);
  return value;
}

Value ChoiceWriter::usage(std::span<const Response> all) const {
  int64_t cached = 0;
  int64_t output = 0;
  int64_t reasoning = 0;
  for (size_t i = 0; i < all.size(); ++i) {
    if (i % choices_ == 0) cached += all[i].reused_tokens;
    output += std::ssize(all[i].tokens);
    reasoning += all[i].reasoning_tokens;
  }
  return {{"prompt_tokens", prompt_tokens_},
          {"completion_tokens", output},
          {"total_tokens", prompt_tokens_ + output},
          {"prompt_tokens_details", {{"cached_tokens", cached}}},
          {"completion_tokens_details", {{"reasoning_tokens", reasoning}}}};
}

}  // namespace packdot::server
