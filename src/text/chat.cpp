#include "packdot/chat.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/check.h"
#include "io/input_file.h"
#include "io/tokenizer_keys.h"
#include "text/jinja/evaluator.h"
#include "text/unicode.h"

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

/// Some templates spell a control token around the role, as in <|user|>. Any other role is text.
constexpr auto kUsualRoles =
    std::to_array<std::string_view>({"system", "developer", "user", "assistant", "model", "tool",
                                     "function", "ipython", "observation"});

}  // namespace

struct ChatTemplate::State {
  Tokenizer tokenizer;
  jinja::Node syntax;
  bool knows_thinking;
  std::vector<std::pair<std::string_view, Token>> tokens;

  jinja::Variables variables(std::span<const ChatMessage> messages,
                             const ChatOptions& options) const {
    jinja::List list;
    for (const ChatMessage& message : messages) {
      check_utf8(message.role, "a message's role");
      check_utf8(message.content, "a message");
      const bool usual = std::ranges::count(kUsualRoles, message.role) > 0;
      list.emplace_back(
          jinja::Dict{{U"role", from_utf8(message.role, usual ? 0 : jinja::kVerbatim)},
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

  /// The same, with a warning of what the template ignores.
  jinja::Text render_checked(std::span<const ChatMessage> messages,
                             const ChatOptions& options) const {
    jinja::Text text = render(messages, options);
    if (options.enable_thinking && !knows_thinking) {
      warn("--no-think (enable_thinking) does nothing: the chat template has no such switch");
    }
    if (messages.empty() || messages[0].role != "system") return text;
    // A template may trim or escape the message, so its absence alone proves nothing.
    if (jinja::to_utf8(text).find(messages[0].content) != std::string::npos) return text;
    std::vector<ChatMessage> changed(messages.begin(), messages.end());
    changed[0].content = "?" + changed[0].content + "?";
    if (render(changed, options) == text)
      warn("the system message does nothing: the chat template leaves it out");
    return text;
  }
};

bool has_chat_template(const Metadata& metadata) {
  return metadata.find(keys::kChatTemplate) != nullptr;
}

ChatTemplate::ChatTemplate(const Metadata& metadata, const Tokenizer& tokenizer)
    : ChatTemplate(metadata, tokenizer, metadata.text(keys::kChatTemplate).value_or("")) {}

ChatTemplate::ChatTemplate(const Metadata& metadata, const Tokenizer& tokenizer,
                           std::string_view source) {
  check(!source.empty(), "the model has no chat template");
  check_utf8(source, "the chat template");
  State state{tokenizer, about(kSubject, [&] { return jinja::parse(without_mark(source)); }),
              source.find("enable_thinking") != std::string::npos};
  for (const auto& [name, key] : kTokenVariables) {
    if (const int64_t id = metadata.integer(key).value_or(-1); id >= 0 && id < tokenizer.size()) {
      state.tokens.emplace_back(name, static_cast<Token>(id));
    }
  }
  state_ = std::make_shared<const State>(std::move(state));
}

std::string ChatTemplate::render(std::span<const ChatMessage> messages,
                                 const ChatOptions& options) const {
  return jinja::to_utf8(state_->render_checked(messages, options));
}

std::vector<Token> ChatTemplate::encode(std::span<const ChatMessage> messages,
                                        const ChatOptions& options) const {
  std::vector<TextRange> verbatim;
  const std::string text = jinja::to_utf8(state_->render_checked(messages, options), &verbatim);
  // Some templates write white space before the start token.
  const Tokenizer& tokenizer = state_->tokenizer;
  const size_t first = std::min(text.find_first_not_of(" \t\r\n"), text.size());
  const std::optional<Token> start = tokenizer.start_token();
  const std::string_view spelling = start ? tokenizer.bytes(*start) : "";
  const bool written = first > 0 && std::string_view(text).substr(first).starts_with(spelling) &&
                       (verbatim.empty() || verbatim[0].begin >= first + spelling.size());
  return tokenizer.encode(text, {.start = !written, .control = true, .verbatim = verbatim});
}

size_t ChatTemplate::drop_oldest_turns(std::vector<ChatMessage>& messages, int64_t context,
                                       std::optional<int64_t> answer_tokens,
                                       const ChatOptions& options) const {
  const WarningScope quiet({});  // the prompt itself will give them
  const auto tokens_in = [&](std::span<const ChatMessage> some) {
    return std::ssize(encode(some, options));
  };
  const int64_t room =
      std::clamp<int64_t>(answer_tokens.value_or(context), 1, std::max<int64_t>(context / 4, 1));
  if (tokens_in(messages) + room <= context) return 0;

  const auto is_user = [](const ChatMessage& message) { return message.role == "user"; };
  std::vector<ChatMessage> kept = messages;
  do {
    const auto first = std::ranges::find_if(kept, is_user);
    const auto second = first == kept.end() ? first : std::find_if(first + 1, kept.end(), is_user);
    if (second == kept.end()) break;
    kept.erase(std::remove_if(first, second,
                              [](const ChatMessage& message) { return message.role != "system"; }),
               second);
  } while (tokens_in(kept) > context / 2);
  // A message that fits no context is about to be refused, and must not take the others with it.
  if (tokens_in(kept) >= context) return 0;
  return std::exchange(messages, kept).size() - kept.size();
}

}  // namespace packdot
