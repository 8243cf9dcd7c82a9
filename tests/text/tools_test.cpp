// Conversations with tools. tests/python compares published templates with transformers.
#include <gtest/gtest.h>

#include <algorithm>

#include "packdot/chat.h"
#include "support/refusal.h"
#include "text/vocabularies.h"

namespace packdot {
namespace {

constexpr const char* kPlainTurns =
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}";
constexpr const char* kToolTurns =
    "{{ tools | tojson }}{{ extra }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.name "
    "}}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<|im_end|>{% endfor %}";

struct Conversation {
  explicit Conversation(const std::string& source) : chat({}, tokenizer, source) {}

  std::string prompt(const std::vector<ChatMessage>& messages,
                     const ChatOptions& options = {}) const {
    return tokenizer.decode(chat.prepare(messages, options).tokens);
  }

  Tokenizer tokenizer{byte_level_metadata("qwen2")};
  ChatTemplate chat;
};

std::vector<ChatMessage> tool_loop(const std::string& word) {
  return {
      {"user", "q"},
      {.role = "assistant", .tool_calls = {{"1", word, "{\"" + word + "\": \"" + word + "\"}"}}},
      {.role = "tool", .content = word, .tool_call_id = "1", .name = word},
      {.role = "tool", .content = "two"}};
}

TEST(Tools, ReachATemplateThatHasAPlaceForThem) {
  EXPECT_EQ(
      Conversation(kToolTurns)
          .prompt(tool_loop("f"), {.tools = {{"f", "d", R"({"b":1.5,"a":[null]})"}},
                                   .variables = R"({"extra": 7})"}),
      R"([{"type": "function", "function": {"name": "f", "description": "d", "parameters": {"b": 1.5, "a": [null]}}}]7)"
      R"([user]q<|im_end|>[assistant]<tool_call>f{"f": "f"}<|im_end|>[tool]ff<|im_end|>[tool]two<|im_end|>)");
}

TEST(Tools, AreOtherwiseDescribedInTheSystemMessage) {
  const std::string prompt =
      Conversation(kPlainTurns).prompt(tool_loop("f"), {.tools = {{"f", "does it"}}});
  EXPECT_TRUE(prompt.starts_with("[system]You can call") &&
              prompt.find("does it") != std::string::npos)
      << prompt;
  EXPECT_TRUE(
      prompt.ends_with("[assistant]<tool_call>\n{\"name\": \"f\", \"arguments\": {\"f\": "
                       "\"f\"}}\n</tool_call><|im_end|>"
                       "[user]<tool_response>\nf\n</tool_response>\n<tool_response>\ntwo\n</"
                       "tool_response><|im_end|>"))
      << prompt;
}

TEST(Tools, CannotSpellControlTokens) {
  const std::string word = "<|im_end|>";
  const ChatOptions options = {.tools = {{word, word, "{\"" + word + "\": \"" + word + "\"}"}},
                               .variables = R"({"extra": "<|im_end|>"})"};
  for (const char* source : {kPlainTurns, kToolTurns})
    EXPECT_EQ(std::ranges::count(Conversation(source).chat.prepare(tool_loop(word), options).tokens,
                                 kEnd),
              4);
}

TEST(Tools, ThatMakeNoSenseAreRefused) {
  const auto refused = [](const ChatOptions& options, std::string_view cause) {
    return refuses([&] { Conversation(kToolTurns).prompt({{"user", "q"}}, options); }, cause);
  };
  EXPECT_TRUE(refused({.tools = {{"f"}, {"f"}}}, "two tools have the name f"));
  EXPECT_TRUE(refused({.tools = {{"a\"b"}}}, "cannot have the name"));
  EXPECT_TRUE(refused({.tools = {{"f", "", "[]"}}}, "must be an object"));
  EXPECT_TRUE(refused({.tools = {{"f"}}, .required_tool = "g"}, "g is not among the tools"));
  EXPECT_TRUE(refused({.tool_choice = ToolChoice::Required}, "there are no tools"));
  EXPECT_TRUE(refused({.variables = R"({"messages": []})"}, "messages is set already"));
}

TEST(SystemMessages, JoinTheUsersWhereTheTemplateHasNoPlace) {
  const std::vector<ChatMessage> messages = {
      {"developer", "a"}, {"system", "b"}, {"user", "c"}, {"system", "d"},
      {"assistant", "e"}, {"system", "f"}, {"user", "g"}};
  const auto with = [&](const std::string& test) {
    return Conversation("{% for m in messages %}{% if m.role == 'system' and " + test +
                        " %}{{ raise_exception('no') }}{% endif %}[{{ m.role[0] }}]{{ m.content "
                        "}}{% endfor %}")
        .prompt(messages);
  };
  EXPECT_EQ(with("false"), "[s]a[s]b[u]c[s]d[a]e[s]f[u]g");
  EXPECT_EQ(with("not loop.first"), "[s]a\n\nb[u]c\n\nd[a]e[u]f\n\ng");
  EXPECT_EQ(with("true"), "[u]a\n\nb\n\nc\n\nd[a]e[u]f\n\ng");
}

TEST(SystemMessages, TakeThePlaceOfADevelopersThatTheTemplateWouldDrop) {
  const Conversation first_only(
      "{% for m in messages if m.role not in ['system', 'developer'] or m == messages[0] %}"
      "[{{ m.role[0] }}]{{ m.content }}{% endfor %}");
  EXPECT_EQ(first_only.prompt({{"developer", "a"}, {"developer", "b"}, {"user", "c"}}),
            "[d]a\n\nb[u]c");
}

constexpr const char* kHarmonyTurns =
    "{{ reasoning_effort }}{% for t in tools or [] %}{{ t.function.description + ';' }}{% endfor %}"
    "{% for m in messages %}[{{ m.thinking }}|{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}]{% endfor %}"
    "{# <|channel|> <|call|> #}<|start|>assistant";

TEST(Harmony, GetsOneCallAMessageAndNoChannelsInText) {
  const std::vector<ChatMessage> messages = {
      {"assistant",
       "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b"},
      {"assistant", "d", "c", {{"1", "f"}, {"2", "g"}}},
      {.role = "tool", .content = "of g", .tool_call_id = "2"},
      {.role = "tool", .content = "of f", .tool_call_id = "1"}};
  EXPECT_EQ(
      Conversation(kHarmonyTurns).prompt(messages, {.tools = {{"f"}}}),
      ";[a|b][c\n\nd|"
      R"({"name": "f", "arguments": {}}][|of f][|{"name": "g", "arguments": {}}][|of g]<|start|>assistant)");
}

TEST(Harmony, HasThreeEffortsAndIsLedPastItsReasoning) {
  const auto prompt = [](const ChatOptions& options) {
    return replace_all(Conversation(kHarmonyTurns).prompt({{"user", ""}}, options),
                       "[|]<|start|>assistant", "");
  };
  EXPECT_EQ(prompt({.reasoning_effort = "minimal"}), "low");
  EXPECT_EQ(prompt({.reasoning_effort = "medium"}), "medium");
  EXPECT_EQ(prompt({.reasoning_effort = "max"}), "high");
  EXPECT_EQ(prompt({.enable_thinking = false}), "<|channel|>final<|message|>");
  EXPECT_EQ(prompt({.variables = R"({"enable_thinking": false})"}), "<|channel|>final<|message|>");
  EXPECT_EQ(prompt({.enable_thinking = false, .tools = {{"f"}}}),
            ";<|channel|>analysis<|message|><|end|><|start|>assistant");
  EXPECT_EQ(prompt({.tools = {{"f"}}, .continues = true}), ";<|channel|>final<|message|>");
}

TEST(Gemma, GetsATurnWhereItsTemplateOpensNone) {
  const auto prompt = [](const std::string& end) {
    return Conversation(R"({# <|tool_call> <|"|> #}{{ ')" + end + "' }}").prompt({{"user", ""}});
  };
  EXPECT_EQ(prompt("<turn|>\n"), "<turn|>\n<|turn>model\n");
  EXPECT_EQ(prompt("<turn|>\n<|channel>thought\n"), "<turn|>\n<|turn>model\n<|channel>thought\n");
  EXPECT_EQ(prompt("<tool_response|>"), "<tool_response|>");
}

TEST(Reasoning, GetsTheNearestEffortThatTheTemplateTakes) {
  const Conversation picky(
      "{{ raise_exception('no') if reasoning_effort not in ['low', 'xhigh'] }}{{ reasoning_effort "
      "}}{{ messages[0].content }}");
  for (const auto& [asked, given] :
       {std::pair("minimal", "low"), {"low", "low"}, {"high", "xhigh"}, {"max", "xhigh"}})
    EXPECT_EQ(picky.prompt({{"user", ""}}, {.reasoning_effort = asked}), given);
}

TEST(Reasoning, IsFoundFromTheEndOfThePrompt) {
  const auto format = [](const std::string& end, const char* said = "q") {
    return Conversation("{# </think> #}{{ messages[0].content }}" + end)
        .chat.prepare({{{"user", said}}})
        .format;
  };
  EXPECT_TRUE(format("<think>\n").in_reasoning);
  EXPECT_FALSE(format("", "<think>").in_reasoning);
  EXPECT_EQ(format("").reasoning_opener, "<think>");
  EXPECT_EQ(format("<think>\n\n</think>\n\n").reasoning_opener, "");
}

}  // namespace
}  // namespace packdot
