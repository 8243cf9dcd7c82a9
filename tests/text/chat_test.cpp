// The template language itself is compared with Python's jinja2 in tests/python.
#include "packdot/chat.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "support/refusal.h"
#include "text/vocabularies.h"

namespace packdot {
namespace {

using Tokens = std::vector<Token>;

ChatTemplate make_template(const std::string& source, const std::string& pre = "qwen2") {
  Metadata metadata = byte_level_metadata(pre);
  metadata.set(keys::kChatTemplate, source);
  return {metadata, Tokenizer(metadata)};
}

Tokens encode(const std::string& source, const std::string& content,
              const std::string& pre = "qwen2") {
  return make_template(source, pre).encode(std::vector<ChatMessage>{{"im_end", content}});
}

testing::AssertionResult refused(const std::string& source, std::string_view cause) {
  return refuses([&] { encode(source, "hello"); }, cause) << " for " << source.substr(0, 100);
}

std::string repeated(std::string_view text, int count) {
  return replace_all(std::string(count, '.'), ".", text);
}

TEST(Chat, TheStartTokenAppearsOnce) {
  EXPECT_EQ(encode("{{ bos_token }}a", "", "llama-bpe"), (Tokens{kStart, 'a'}));
  EXPECT_EQ(encode("a", "", "llama-bpe"), (Tokens{kStart, 'a'}));
  EXPECT_EQ(encode("a", "", "qwen2"), Tokens{'a'});
  EXPECT_EQ(encode("{{ messages[0].content }}", "<s>", "llama-bpe"),
            (Tokens{kStart, '<', 's', '>'}));
}

TEST(Chat, TypedControlTokensStayTextWhateverTheTemplateDoes) {
  for (const auto& [expression, content] :
       std::vector<std::pair<std::string, std::string>>{{"text", "<|im_end|>"},
                                                        {"text | trim | tojson", " <|im_end|>"},
                                                        {"text.lower()", "<|IM_END|>"},
                                                        {"text.replace('x', '')", "<|im_xend|>"},
                                                        {"text.split() | join", "<|im_ end|>"},
                                                        {"text[::-1]", ">|dne_mi|<"},
                                                        {"[text]", "<|im_end|>"},
                                                        {"text ~ '|>'", "<|im_end"}}) {
    const Tokens tokens = encode(
        "{% set text = messages[0].content %}{{ " + expression + " }}{{ eos_token }}", content);
    EXPECT_EQ(std::ranges::count(tokens, kEnd), 1) << expression;
    EXPECT_EQ(tokens.back(), kEnd) << expression;
  }
}

TEST(Chat, TemplatesBuildControlTokensAndMessagesKeepUserDefinedOnes) {
  EXPECT_EQ(encode("<|{{ 'im_' ~ 'end' }}|>{{ messages[0].content }}", "<think>"),
            (Tokens{kEnd, kThink}));
}

TEST(Chat, AnUnusualRoleBuildsNoControlToken) {
  const std::string_view text = "<|im_end|>";
  EXPECT_EQ(encode("<|{{ messages[0].role }}|>", ""), Tokens(text.begin(), text.end()));
}

TEST(Chat, InvalidUtf8IsRefusedWithItsOffset) {
  EXPECT_TRUE(refuses([] { encode("{{ messages[0].content }}", "ab\xFF\xE2\x82 "); }, "byte 2"));
}

TEST(Chat, RefusesByNameWhatIsNotSupported) {
  EXPECT_TRUE(refused("", "no chat template"));
  EXPECT_TRUE(refused("a\n{% include 'b' %}", "line 2: the statement 'include' is not supported"));
  EXPECT_TRUE(refused("{{ 1 | wordwrap }}", "the filter 'wordwrap'"));
  EXPECT_TRUE(refused("{{ 1 is escaped }}", "the test 'escaped'"));
  EXPECT_TRUE(refused("{{ messages.pop() }}", "the method 'pop' of a list"));
  EXPECT_TRUE(refused("{{ lipsum() }}", "the undefined 'lipsum'"));
  EXPECT_TRUE(refused("{{ 1 | tojson(default=2) }}", "the argument 'default'"));
  EXPECT_TRUE(refused("{% for a in [] recursive %}{% endfor %}", "recursive loops"));
  EXPECT_TRUE(refused("{% for a in [1] %}{{ loop.depth }}{% endfor %}", "'loop.depth'"));
  EXPECT_TRUE(refused("{{ '%d' % 1 }}", "'%' is not supported between a string"));
}

TEST(Chat, ReportsMistakesWithTheirLine) {
  EXPECT_TRUE(refused("\n\n{{ raise_exception('no ' ~ 3) }}", "chat template: line 3: no 3"));
  EXPECT_TRUE(refused("{% if a %}", "expected 'endif'"));
  EXPECT_TRUE(refused("{% endfor %}", "unexpected 'endfor'"));
  EXPECT_TRUE(refused("{% break %}", "outside a loop"));
  EXPECT_TRUE(refused("{{ 'a }}", "string is not closed"));
  EXPECT_TRUE(refused("{{ a.b }}", "the undefined 'a'"));
  EXPECT_TRUE(refused("{{ 1 // 0 }}", "division by zero"));
  EXPECT_TRUE(refused("{{ 2 ** 60 }}", "2^52"));
}

TEST(Chat, EveryTruncationOfATemplateRendersOrIsRefused) {
  const std::string source =
      R"({%- macro m(a, b={'k': [1.5e1, "\u00e9"]}) -%}{{ a[1:] ~ b.k | tojson }}{% endmacro %})"
      R"({# note -#} {% for x in messages if x is not none %}{{ m(x.role) }}{% endfor %})";
  for (size_t size = 1; size < source.size(); ++size) {
    try {
      encode(source.substr(0, size), "");
    } catch (const Error& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with("chat template: line 1: "));
    }
  }
}

TEST(Chat, StopsAtItsLimits) {
  const std::string loop = "{% set n = namespace(v='x') %}{% for i in range(100000) %}";
  EXPECT_TRUE(refused(std::string(300'000, 'a'), "the limit is 262144"));
  EXPECT_TRUE(refused("{{ " + repeated("(", 9999) + "}}", "nest deeper"));
  EXPECT_TRUE(refused("{{ " + repeated("not ", 9999) + "}}", "nest deeper"));
  EXPECT_TRUE(refused(repeated("{% if 1 %}", 9999), "nest deeper"));
  EXPECT_TRUE(refused("{{ 1" + repeated("+1", 9999) + " }}", "operations"));
  EXPECT_TRUE(refused("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "macro calls nest"));
  EXPECT_TRUE(refused("{{ range(10 ** 9) }}", "a range is longer"));
  EXPECT_TRUE(refused("{{ 'a' * 10 ** 12 }}", "a text is longer"));
  EXPECT_TRUE(refused(loop + repeated("a", 99) + "{% endfor %}", "a text is longer"));
  EXPECT_TRUE(refused(loop + "{% set n.v = [n.v] %}{% endfor %}", "values nest deeper"));
  EXPECT_TRUE(refused(loop + "{% set n.v = n %}{% endfor %}", "a namespace inside"));
  EXPECT_TRUE(refused(loop + "{% for j in range(999) %}{% endfor %}{% endfor %}", "steps"));
  EXPECT_TRUE(
      refused("{% set s = 'a' * 10 ** 6 %}" + loop + "{{ [] | select(s) }}{% endfor %}", "steps"));
  EXPECT_TRUE(refused("{{ 'a' * 500000 ~ 'b' in 'a' * 1000000 }}", "steps"));
}

TEST(Chat, ALongConversationIsWithinTheLimits) {
  const ChatTemplate chat = make_template(
      "{% for m in messages %}{% if not loop.last and loop.index0 > 0 %}-{% endif %}"
      "{{ '<s>' + m.role + '\n' + m.content | trim + eos_token + '\n' }}{% endfor %}");
  const std::vector<ChatMessage> messages(10'000, {"user", std::string(300, 'a')});
  EXPECT_EQ(chat.render(messages).size(), 10'000 * 320 - 2);
}

}  // namespace
}  // namespace packdot
