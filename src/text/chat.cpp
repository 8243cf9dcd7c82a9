#include "packdot/chat.h"

#include <algorithm>
#include <array>

#include "core/check.h"
#include "io/input_file.h"
#include "io/tokenizer_keys.h"
#include "text/jinja/evaluator.h"

namespace packdot {
namespace {

namespace keys = tokenizer_keys;
using jinja::from_utf8;

constexpr std::string_view kSubject = "chat template";

/// Template variables that spell a token, each with the key that names it.
constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kTokenVariables = {
    {{"bos_token", keys::kBos},
     {"eos_token", keys::kEos},
     {"unk_token", keys::kUnknown},
     {"pad_token", keys::kPadding}}};

}  // namespace

struct ChatTemplate::State {
  Tokenizer tokenizer;
  jinja::Node syntax;
  std::vector<std::pair<std::string_view, Token>> tokens;

  jinja::Variables variables(std::span<const ChatMessage> messages,
                             const ChatOptions& options) const {
    jinja::List list;
    for (const ChatMessage& message : messages) {
      list.emplace_back(jinja::Dict{{U"role", from_utf8(message.role)},
                                    {U"content", from_utf8(message.content, jinja::kVerbatim)}});
    }
    jinja::Variables variables = {{"messages", std::move(list)},
                                  {"tools", nullptr},
                                  {"documents", nullptr},
                                  {"add_generation_prompt", options.add_generation_prompt}};
    if (options.enable_thinking) {
      variables.emplace_back("enable_thinking", *options.enable_thinking);
    }
    for (const auto& [name, token] : tokens) {
      variables.emplace_back(name, from_utf8(tokenizer.bytes(token)));
    }
    return variables;
  }

  jinja::Text render(std::span<const ChatMessage> messages, const ChatOptions& options) const {
    return about(kSubject, [&] {
      return jinja::render(syntax, [&] { return variables(messages, options); });
    });
  }
};

ChatTemplate::ChatTemplate(const Metadata& metadata, const Tokenizer& tokenizer) {
  const std::string source = metadata.text(keys::kChatTemplate).value_or("");
  check(!source.empty(), "the model has no chat template");
  State state{tokenizer, about(kSubject, [&] { return jinja::parse(without_mark(source)); })};
  for (const auto& [name, key] : kTokenVariables) {
    if (const int64_t id = metadata.integer(key).value_or(-1); id >= 0 && id < tokenizer.size()) {
      state.tokens.emplace_back(name, static_cast<Token>(id));
    }
  }
  state_ = std::make_shared<const State>(std::move(state));
}

std::string ChatTemplate::render(std::span<const ChatMessage> messages,
                                 const ChatOptions& options) const {
  return jinja::to_utf8(state_->render(messages, options));
}

std::vector<Token> ChatTemplate::encode(std::span<const ChatMessage> messages,
                                        const ChatOptions& options) const {
  std::vector<TextRange> verbatim;
  const std::string text = jinja::to_utf8(state_->render(messages, options), &verbatim);
  // Some templates write white space before the start token.
  const Tokenizer& tokenizer = state_->tokenizer;
  const size_t first = std::min(text.find_first_not_of(" \t\r\n"), text.size());
  const std::optional<Token> start = tokenizer.start_token();
  const std::string_view spelling = start ? tokenizer.bytes(*start) : "";
  const bool written = first > 0 && std::string_view(text).substr(first).starts_with(spelling) &&
                       (verbatim.empty() || verbatim[0].begin >= first + spelling.size());
  return tokenizer.encode(text, {.start = !written, .control = true, .verbatim = verbatim});
}

}  // namespace packdot
