#include "packdot/chat.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/check.h"
#include "io/input_file.h"
#include "io/tokenizer_keys.h"
#include "text/calls/harmony.h"
#include "text/chat_grammar.h"
#include "text/chat_repairs.h"
#include "text/chat_variables.h"
#include "text/efforts.h"
#include "text/jinja/evaluator.h"
#include "text/tool_syntax.h"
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

constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kReasoningMarks = {
    {{"<think>", "</think>"},
     {"[THINK]", "[/THINK]"},
     {"<mm:think>", "</mm:think>"},
     {kGemmaOpener, kGemmaCloser}}};

/// What a template is tried with, to see where it has a place.
constexpr const char* kProbe = "Xq7probe";

void check_tools(const ChatOptions& options) {
  constexpr size_t kMostTools = 1024;
  check(options.tools.size() <= kMostTools, "there are more than {} tools", kMostTools);
  for (const Tool& tool : options.tools) {
    // Every syntax writes names without escapes.
    const auto breaks = [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; };
    check(!tool.name.empty() && std::ranges::none_of(tool.name, breaks),
          "a tool cannot have the name {:.100}", Json::quote(tool.name));
    check(std::ranges::count(options.tools, tool.name, &Tool::name) == 1,
          "two tools have the name {:.100}", tool.name);
  }
  check(options.required_tool.empty() ||
            std::ranges::count(options.tools, options.required_tool, &Tool::name) > 0,
        "the chosen tool {:.100} is not among the tools", options.required_tool);
  check(options.tool_choice != ToolChoice::Required || !options.tools.empty(),
        "a tool call is required, but there are no tools");
}

std::span<const Tool> offered_tools(const ChatOptions& options) {
  return options.tool_choice == ToolChoice::None ? std::span<const Tool>() : options.tools;
}

Json variables_of(const ChatOptions& options) {
  return {options.variables.empty() ? "{}" : options.variables, "the template's variables"};
}

/// Whether the model is to reason, if the caller has said so in either way.
std::optional<bool> thinking_of(const ChatOptions& options) {
  const Json given = variables_of(options)["enable_thinking"];
  return given.is(Json::Kind::Flag) ? given.as<bool>() : options.enable_thinking;
}

/// Each system message after the first `kept` messages joins a neighbour, so roles still alternate.
void fold_system_messages(std::vector<ChatMessage>& messages, size_t kept) {
  std::vector<ChatMessage> folded;
  bool open = false;  // the last of them was a system message
  for (ChatMessage& message : messages) {
    const bool system = message.role == "system" && folded.size() >= kept;
    const bool joins = system ? !folded.empty() && folded.back().role != "assistant"
                              : open && message.role == "user";
    open = system && (open || !joins);
    if (joins) {
      folded.back().content += "\n\n" + message.content;
    } else {
      folded.push_back(std::move(message));
      if (system) folded.back().role = "user";
    }
  }
  messages = std::move(folded);
}

}  // namespace

struct ChatTemplate::State {
  Tokenizer tokenizer;
  jinja::Node syntax;
  std::string source;
  std::optional<ToolSyntax> tool_syntax;
  std::vector<std::pair<std::string_view, Token>> tokens;

  bool mentions(std::string_view word) const { return source.find(word) != std::string::npos; }

  jinja::Text render(std::span<const ChatMessage> messages, const ChatOptions& options,
                     const ToolSupport& support) const {
    const auto given = variables_of(options).fields();
    const std::optional<bool> thinks = thinking_of(options);
    const auto variables = [&] {
      const std::span<const Tool> tools = offered_tools(options);
      jinja::Variables all = {{"messages", template_messages(messages, tools, support)},
                              {"tools", template_tools(tools, support)},
                              {"add_generation_prompt", options.add_generation_prompt}};
      for (const auto& [name, token] : tokens)
        all.emplace_back(name, from_utf8(tokenizer.bytes(token)));
      const auto has = [&](std::string_view name) {
        return std::ranges::count(all, name, &jinja::Variables::value_type::first) > 0;
      };
      check(given.size() <= 256, "it is given more than 256 variables");
      for (const auto& [name, value] : given) {
        check(!has(name), "its variable {:.100} is set already", name);
        all.emplace_back(name, template_value(value));
      }
      const auto fall_back = [&](std::string_view name, jinja::Value value) {
        if (!has(name)) all.emplace_back(name, std::move(value));
      };
      fall_back("documents", nullptr);
      if (options.enable_thinking) fall_back("enable_thinking", *options.enable_thinking);
      if (thinks && tool_syntax == ToolSyntax::MiniMax)
        fall_back("thinking_mode", *thinks ? U"enabled" : U"disabled");
      if (!options.reasoning_effort.empty())
        fall_back("reasoning_effort", from_utf8(options.reasoning_effort, jinja::kVerbatim));
      return all;
    };
    jinja::Text text = about(kSubject, [&] { return jinja::render(syntax, variables); });
    if (tool_syntax == ToolSyntax::Harmony && (thinks == false || options.continues))
      skip_harmony_reasoning(text, !options.continues && !offered_tools(options).empty());
    return text;
  }

  /// Whether the template takes a conversation that holds kProbe, and writes that.
  bool shows_probe(const std::vector<ChatMessage>& messages,
                   const ChatOptions& options = {}) const {
    try {
      return jinja::to_utf8(render(messages, options, {})).find(kProbe) != std::string::npos;
    } catch (const Error&) {
      return false;
    }
  }

  bool takes_system() const { return shows_probe({{"system", kProbe}, {"user", "a"}}); }

  /// Some templates know a developer only as the first message.
  bool takes_later_developer() const {
    return mentions("developer") &&
           shows_probe({{"system", "a"}, {"developer", kProbe}, {"user", "a"}});
  }

  /// Templates refuse all but their own few. This is the next above that it takes, or else below.
  std::string nearest_effort(const std::string& asked) const {
    std::vector<std::string_view> order(kEfforts.begin(), kEfforts.end());
    const auto place = std::ranges::find(order, asked);
    if (place == order.end() || !mentions("reasoning_effort")) return asked;
    // gpt-oss knows three, though its template takes any word.
    if (tool_syntax == ToolSyntax::Harmony)
      return std::string(
          *std::clamp(place, std::ranges::find(order, "low"), std::ranges::find(order, "high")));
    std::reverse(order.begin(), place);
    std::rotate(order.begin(), place, order.end());
    const auto taken = std::ranges::find_if(order, [&](std::string_view effort) {
      return shows_probe({{"user", kProbe}},
                         {.enable_thinking = true, .reasoning_effort = std::string(effort)});
    });
    return taken == order.end() ? asked : std::string(*taken);
  }

  ToolSupport tool_support(std::span<const ChatMessage> messages,
                           const ChatOptions& options) const {
    if (options.tools.empty() &&
        std::ranges::all_of(messages, &std::vector<ToolCall>::empty, &ChatMessage::tool_calls))
      return {tool_syntax.value_or(ToolSyntax::Json)};
    const auto shows = [&](const char* description, const char* value, const char* result) {
      const ToolCall call = {"123456789", "f", fmt::format(R"({{"x": "{}"}})", value)};
      const char* schema = R"({"type": "object", "properties": {"x": {"type": "string"}}})";
      return shows_probe({{"user", "a"},
                          {.role = "assistant", .tool_calls = {call}},
                          {.role = "tool", .content = result, .tool_call_id = call.id}},
                         {.tools = {{"f", description, schema}}});
    };
    if (!tool_syntax || !shows(kProbe, "a", "a"))
      return {ToolSyntax::Json, false, false, false, takes_system()};
    return {*tool_syntax, true, shows("a", kProbe, "a"), shows("a", "a", kProbe)};
  }

  jinja::Text render(std::span<const ChatMessage> messages, ChatOptions options) const {
    check_tools(options);
    options.reasoning_effort = nearest_effort(options.reasoning_effort);
    return render(messages, options, tool_support(messages, options));
  }

  std::vector<Token> encode(const jinja::Text& rendered) const {
    std::vector<TextRange> verbatim;
    const std::string text = jinja::to_utf8(rendered, &verbatim);
    // Some templates write white space before the start token.
    const size_t first = std::min(text.find_first_not_of(" \t\r\n"), text.size());
    const std::optional<Token> start = tokenizer.start_token();
    const std::string_view spelling = start ? tokenizer.bytes(*start) : "";
    const bool written = first > 0 && std::string_view(text).substr(first).starts_with(spelling) &&
                         (verbatim.empty() || verbatim[0].begin >= first + spelling.size());
    return tokenizer.encode(text, {.start = !written, .control = true, .verbatim = verbatim});
  }

  /// The last mark that the template has written says whether the answer is reasoning, or past it.
  void find_reasoning(jinja::TextView prompt, AnswerFormat& format) const {
    if (format.syntax == ToolSyntax::Harmony) {
      if (ends_with_mark(prompt, harmony::kFinal)) return;
      format.reasoning_opener = harmony::kAnalysis;
      format.reasoning_closer = harmony::kEnd;
      return;
    }
    while (!prompt.empty() && jinja::is_space(jinja::code_of(prompt.back())))
      prompt.remove_suffix(1);
    for (const auto& [opener, closer] : kReasoningMarks) {
      if (!(mentions(opener) || mentions(closer)) || ends_with_mark(prompt, closer)) continue;
      format.reasoning_opener = opener;
      format.reasoning_closer = closer;
      format.in_reasoning = ends_with_mark(prompt, opener);
    }
  }

  /// The same, with a warning of what the template ignores.
  jinja::Text render_checked(std::span<const ChatMessage> messages,
                             const ChatOptions& options) const {
    jinja::Text text = render(messages, options);
    const bool effort = !options.reasoning_effort.empty();
    const bool has_switch = mentions("enable_thinking") || tool_syntax == ToolSyntax::MiniMax ||
                            tool_syntax == ToolSyntax::Harmony ||
                            (effort && mentions("reasoning_effort"));
    if (options.enable_thinking && !has_switch) {
      warn("{} does nothing: the chat template has no such switch",
           effort ? "--reasoning-effort" : "--no-think (enable_thinking)");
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
              std::string(source), tool_syntax_of(source)};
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
  return state_->encode(state_->render_checked(messages, options));
}

ChatPrompt ChatTemplate::prepare(std::span<const ChatMessage> messages,
                                 const ChatOptions& options) const {
  check(!messages.empty(), "there are no messages");
  std::vector<ChatMessage> adapted = state_->tool_syntax == ToolSyntax::Harmony
                                         ? with_single_calls(messages)
                                         : std::vector(messages.begin(), messages.end());
  if (adapted[0].role == "developer" && !state_->mentions("developer")) adapted[0].role = "system";
  const std::span later = std::span(adapted).subspan(1);
  if (std::ranges::count(later, "developer", &ChatMessage::role) > 0 &&
      !state_->takes_later_developer()) {
    for (ChatMessage& message : later) {
      if (message.role == "developer") message.role = "system";
    }
  }
  const auto is_system = [](const ChatMessage& message) { return message.role == "system"; };
  if (std::ranges::any_of(adapted, is_system) && !state_->takes_system()) {
    fold_system_messages(adapted, 0);
  } else if (std::any_of(adapted.begin() + 1, adapted.end(), is_system) &&
             !state_->shows_probe({{"system", "a"},
                                   {"user", "a"},
                                   {"assistant", "a"},
                                   {"system", kProbe},
                                   {"user", "a"}})) {
    fold_system_messages(adapted, 1);
  }

  check_tools(options);
  ChatOptions own = options;
  own.reasoning_effort = state_->nearest_effort(options.reasoning_effort);
  const ToolSupport support = state_->tool_support(adapted, own);
  jinja::Text text = state_->render(adapted, own, support);
  if (support.syntax == ToolSyntax::Gemma && options.add_generation_prompt) reopen_gemma_turn(text);
  const std::span<const Tool> tools = offered_tools(options);
  AnswerFormat format = {.syntax = support.syntax, .tools = {tools.begin(), tools.end()}};
  state_->find_reasoning(text, format);
  return {state_->encode(text), format, answer_grammar(format, options)};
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
