#include <gtest/gtest.h>

#include "support/refusal.h"
#include "text/chat_grammar.h"
#include "text/grammar/constraint.h"
#include "text/vocabularies.h"

namespace packdot {
namespace {

using Kind = Grammar::Kind;

const GrammarCompiler& compiler() {
  static const GrammarCompiler kCompiler{Tokenizer(byte_level_metadata("qwen2"))};
  return kCompiler;
}

/// Whether the masks let the bytes of `text` through, and then the end token.
bool allows(const Grammar& grammar, std::string_view text) {
  const std::unique_ptr<Matcher> matcher = compiler().compile(grammar)->start();
  std::array<uint32_t, 9> mask{};
  const auto may_come = [&](Token token) { return (mask.at(token / 32) >> token % 32 & 1) != 0; };
  for (const unsigned char byte : text) {
    matcher->fill(mask);
    EXPECT_FALSE(may_come(kStart));
    if (!may_come(byte)) return false;
    matcher->accept(byte);
  }
  matcher->fill(mask);
  return may_come(kEnd);
}

std::string minimax_call(const std::string& arguments) {
  return replace_all("@<tool_call>\n@<invoke name=\"f\">" + arguments + "@</invoke>\n@</tool_call>",
                     "@", "]<]minimax[>[");
}

TEST(Grammar, OfEachKindAllowsJustItsLanguage) {
  const auto check = [](const Grammar& grammar, std::string_view good, std::string_view bad) {
    EXPECT_TRUE(allows(grammar, good)) << grammar.text;
    EXPECT_FALSE(allows(grammar, bad)) << grammar.text;
    EXPECT_FALSE(allows(grammar, good.substr(0, good.size() - 1))) << grammar.text;
  };
  check({Kind::JsonObject}, "{\n  \"a\": [1, {\"é\": null}]\n}", "[1]");
  check({Kind::Regex, "(ab|[(])+c"}, "ab(c", "ac");
  check({Kind::Ebnf, "# (\nroot ::= \"(\" root \")\" | \"x\""}, "((x))", "(x))");
  const auto schema = [](const char* text) { return Grammar{Kind::JsonSchema, text}; };
  check(
      schema(
          R"({"type": "object", "properties": {"b": {"type": "integer", "maximum": 9}, "a": {"enum": ["x"]}}, "required": ["b", "a"]})"),
      R"({"b": 3, "a": "x"})", R"({"b": 10, "a": "x"})");
  check(schema(R"({"type": "object", "required": ["k"]})"), R"({"k": [2]})", "{}");
  check(schema(R"({"type": "array", "minItems": 1})"), "[1, \"a\"]", "[]");
  check(
      schema(
          R"({"$defs": {"T": {"type": "array", "items": {"$ref": "#/$defs/T"}}}, "$ref": "#/$defs/T"})"),
      "[[], [[]]]", "[1]");
  check(schema(R"({"type": "object", "properties": {"not": {"type": "null"}}})"),
        R"({"not": null})", R"({"not": 1})");
}

TEST(Grammar, RefusesWhatItCouldNotEnforce) {
  const auto refused = [](Kind kind, const std::string& text, std::string_view cause) {
    // The second time, the compiler's cache must not hide it.
    for (int time = 0; time < 2; ++time)
      EXPECT_TRUE(refuses([&] { compiler().compile({kind, text}); }, cause)) << text.substr(0, 99);
  };
  refused(Kind::JsonSchema, R"({"properties": {"a": {"not": {}}}})",
          "properties.a.not cannot be enforced");
  refused(Kind::JsonSchema, R"({"type": "array", "uniqueItems": true})", "uniqueItems cannot be");
  refused(Kind::JsonSchema, R"({"anyOf": [{}], "type": "string"})",
          "type cannot be enforced beside anyOf");
  refused(Kind::JsonSchema, R"({"minimum": 3})", "needs a type");
  refused(Kind::JsonSchema, R"({"type": "number", "multipleOf": 0.3})", "multipleOf");
  refused(Kind::JsonSchema, R"({"$ref": "other.json"})", "cannot be enforced");
  refused(Kind::JsonSchema, R"({"x": {"not": {}}, "$ref": "#/x"})", "part of the same schema");
  refused(Kind::JsonSchema, R"({"type": "thing"})", "cannot be enforced");
  refused(Kind::JsonSchema, R"({"type": "string", "pattern": ")" + std::string(9999, '(') + "\"}",
          "nests deeper");
  refused(Kind::JsonSchema, "{]", "not valid JSON");
  refused(Kind::JsonSchema, std::string(200'000, ' '), "more than 128 KiB");
  refused(Kind::Regex, "a(", "cannot be enforced");
  refused(Kind::Regex, std::string(9999, '('), "nests deeper");
  refused(Kind::Ebnf, "root ::= other", "cannot be enforced");
}

TEST(Grammar, ThatTakesEverLongerIsGivenUp) {
  EXPECT_TRUE(refuses(
      [] {
        allows({Kind::Ebnf, "root ::= root root root | \"a\" | \"\""}, std::string(100'000, 'a'));
      },
      "too ambiguous"));
}

TEST(Grammar, LeavesReasoningFree) {
  const ChatOptions options = {.grammar = {Kind::Regex, "yes|no"}};
  const Grammar may = answer_grammar({"<think>", "</think>"}, options);
  EXPECT_TRUE(allows(may, "no") && allows(may, "<think>\nhm </\n</think>\n\nyes"));
  EXPECT_FALSE(allows(may, "<think>a</think>b</think>yes"));
  const Grammar must = answer_grammar({"<think>", "</think>", true}, options);
  EXPECT_TRUE(allows(must, "hm</think>no"));
  EXPECT_FALSE(allows(must, "no"));
}

TEST(Grammar, HoldsCallsToTheirToolsInEverySyntax) {
  const std::vector<Tool> tools = {
      {"f", "",
       R"({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]})"},
      {"g"},
      {"h", "", R"({"not": {}})"}};
  for (auto [syntax, call] : std::initializer_list<std::pair<ToolSyntax, std::string>>{
           {ToolSyntax::Json,
            "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 7}}\n</tool_call>"},
           {ToolSyntax::Xml,
            "<tool_call>\n<function=f>\n<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>"},
           {ToolSyntax::Granite, R"(<|tool_call|>[{"name": "f", "arguments": {"n": 7}}])"},
           {ToolSyntax::MistralList, R"([TOOL_CALLS][{"name": "f", "arguments": {"n": 7}}])"},
           {ToolSyntax::Mistral, R"([TOOL_CALLS]f[ARGS]{"n": 7})"},
           {ToolSyntax::Gemma, "<|tool_call>call:f{n:7}<tool_call|>"},
           {ToolSyntax::Glm,
            "<tool_call>f<arg_key>n</arg_key><arg_value>7</arg_value></tool_call>"},
           {ToolSyntax::MiniMax, minimax_call("@<n>7@</n>")},
           {ToolSyntax::Llama, R"({"name": "f", "parameters": {"n": 7}})"}}) {
    SCOPED_TRACE(call);
    const AnswerFormat format = {.syntax = syntax, .tools = tools};
    EXPECT_FALSE(answer_grammar(format, {}));
    const Grammar required = answer_grammar(format, {.tool_choice = ToolChoice::Required});
    const Grammar single = answer_grammar(format, {.parallel_calls = false});
    EXPECT_TRUE(allows(required, call) && allows(single, call) && allows(single, "Hello"));
    EXPECT_FALSE(allows(required, "Hello") || allows(single, call + "\n" + call));
    EXPECT_FALSE(allows(answer_grammar(format, {.required_tool = "g"}), call));
    call[call.find('7')] = 'x';
    EXPECT_FALSE(allows(required, call) || allows(single, call));
  }
}

TEST(Grammar, HasGemmasArgumentsInTheOrderOfItsTemplate) {
  const AnswerFormat format = {
      "<|channel>thought",
      "<channel|>",
      false,
      ToolSyntax::Gemma,
      {{"f", "",
        R"({"properties": {"z": {"type": "null"}, "B": {"type": "string"}, "a": {"type": "null"}}})"}}};
  const Grammar grammar = answer_grammar(format, {.tool_choice = ToolChoice::Required});
  const std::string call = R"(<|tool_call>call:f{a:null,B:<|"|>"<|"|>,z:null}<tool_call|>)";
  EXPECT_TRUE(allows(grammar, call + call));
  EXPECT_TRUE(allows(grammar, "<|channel>thought\nhm<channel|>" + call));
  EXPECT_FALSE(
      allows(grammar, "<|channel>thought\n<|tool_call>call:g{}<tool_call|><channel|>" + call));
}

TEST(Grammar, LeavesArgumentsFreeThatItCannotHoldUnlessTheToolIsStrict) {
  const Tool tool = {"f", "", R"({"properties": {"s": {"type": "string", "minLength": 2}}})"};
  for (const auto& [syntax, call] :
       {std::pair(ToolSyntax::MiniMax, minimax_call("@<s>a@</s>")),
        {ToolSyntax::Gemma, R"(<|tool_call>call:f{s:<|"|>a<|"|>}<tool_call|>)"}}) {
    AnswerFormat format = {.syntax = syntax, .tools = {tool}};
    EXPECT_TRUE(allows(answer_grammar(format, {.required_tool = "f"}), call));
    format.tools[0].strict = true;
    EXPECT_TRUE(refuses([&] { answer_grammar(format, {}); }, "the tool f"));
  }
}

TEST(Grammar, LetsMiniMaxDeclineToReason) {
  const Grammar grammar = answer_grammar({"<mm:think>", "</mm:think>", false, ToolSyntax::MiniMax},
                                         {.grammar = {Kind::Regex, "yes"}});
  EXPECT_TRUE(allows(grammar, "</mm:think>yes") && allows(grammar, "<mm:think>a</mm:think>yes"));
}

TEST(Grammar, FollowsHarmonysChannels) {
  const AnswerFormat format = {"<|channel|>analysis<|message|>",
                               "<|end|>",
                               false,
                               ToolSyntax::Harmony,
                               {{"f", "", R"({"properties": {"n": {"type": "integer"}}})"}}};
  const std::string next = "<|end|><|start|>assistant";
  const std::string reasoned = format.reasoning_opener + "hm" + next;
  const std::string text = "<|channel|>final<|message|>";
  const std::string call = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>";
  EXPECT_FALSE(answer_grammar(format, {}));

  const Grammar required = answer_grammar(format, {.tool_choice = ToolChoice::Required});
  EXPECT_TRUE(allows(required, reasoned + call + R"({"n": 1})"));
  EXPECT_TRUE(allows(required, " to=functions.f<|channel|>commentary json<|message|>{}"));
  EXPECT_FALSE(allows(required, reasoned + call + R"({"n": "1"})") || allows(required, text + "a"));

  const Grammar single = answer_grammar(format, {.parallel_calls = false});
  EXPECT_TRUE(allows(single, reasoned + text + "a"));
  EXPECT_TRUE(allows(single, reasoned + "<|channel|>commentary<|message|>a" + next + call + "{}"));
  EXPECT_FALSE(allows(single, text + "a" + next + call + "[]"));

  const ChatOptions options = {.grammar = {Kind::Regex, "yes"}};
  EXPECT_TRUE(allows(answer_grammar(format, options), reasoned + text + "yes"));
  EXPECT_FALSE(allows(answer_grammar(format, options), reasoned + text + "no"));
  EXPECT_TRUE(allows(answer_grammar({.syntax = ToolSyntax::Harmony}, options), "yes"));
}

}  // namespace
}  // namespace packdot
