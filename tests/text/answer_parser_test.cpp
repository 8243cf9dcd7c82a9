#include "text/answer_parser.h"

#include <gtest/gtest.h>

#include "text/unicode.h"

namespace packdot {
namespace {

const std::vector<Tool> kOneTool = {{"f", "", R"({"type": "object", "properties": {
    "s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"}, "e": {"$ref": "#/$defs/E"},
    "o": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "p": {"type": "string", "pattern": "1."},
    "l": {"type": "array", "items": {"$ref": "#/$defs/P"}}},
    "$defs": {"P": {"type": "object", "properties": {"item": {"type": "string"}, "v": {"type": "array"}}}, "E": {"enum": ["1", null]}}})"}};

/// As "reasoning|text|name arguments|…", which must not depend on how the answer is cut.
std::string parsed(const AnswerFormat& format, std::string_view answer) {
  std::string first;
  for (const size_t step : {answer.size(), size_t{1}, size_t{3}}) {
    AnswerParser parser(format);
    std::string reasoning, text, calls;
    for (size_t at = 0; at < answer.size() + step; at += step) {
      const auto parts =
          parser.push(answer.substr(std::min(at, answer.size()), step), at >= answer.size());
      reasoning += parts.reasoning;
      text += parts.text;
      for (const ToolCall& call : parts.calls)
        calls.append("|").append(call.name).append(" ").append(call.arguments);
    }
    const std::string all = reasoning.append("|").append(text).append(calls);
    if (first.empty()) first = all;
    EXPECT_EQ(all, first) << "in steps of " << step;
  }
  return first;
}

std::string calls_in(ToolSyntax syntax, std::string_view answer) {
  return parsed({.syntax = syntax, .tools = kOneTool}, answer);
}

TEST(AnswerParser, TakesReasoningOnlyFromTheStart) {
  const AnswerFormat format = {"<think>", "</think>"};
  EXPECT_EQ(parsed(format, "<think>\na\n\nb\n</think>\n\n c\n"), "a\n\nb| c\n");
  EXPECT_EQ(parsed(format, "\n<thing> <think>x</think>"), "|\n<thing> <think>x</think>");
  EXPECT_EQ(parsed(format, "<think>cut </thi"), "cut </thi|");
  EXPECT_EQ(parsed(format, "<thi"), "|<thi");
  EXPECT_EQ(parsed({"<think>", "</think>", true}, "a\n</think>\n\nb"), "a|b");
  EXPECT_EQ(parsed({}, "<think>a</think><tool_call>"), "|<think>a</think><tool_call>");
}

TEST(AnswerParser, PassesTextOnAtOnce) {
  AnswerParser parser({.tools = kOneTool});
  EXPECT_EQ(parser.push("a <to", false).text, "a ");
  EXPECT_EQ(parser.push("p", false).text, "<top");
  EXPECT_EQ(parser.push(R"(<tool_call>{"name": "f"}</tool_call>)", false).calls.size(), 1);
}

TEST(AnswerParser, ReadsCallsInJson) {
  const std::string call =
      "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\":\"</tool_call>\"}}\n</tool_call>";
  EXPECT_EQ(calls_in(ToolSyntax::Json, "Well.\n\n" + call + "\n" + call + "\n"),
            R"(|Well.|f {"s": "</tool_call>"}|f {"s": "</tool_call>"})");
  EXPECT_EQ(calls_in(ToolSyntax::Json, R"(<tool_call>{"name": "g", "arguments": "{\"n\": 1}"})"),
            R"(||g {"n": 1})");
  EXPECT_EQ(calls_in(ToolSyntax::Granite,
                     R"(<|tool_call|>[{"name": "f", "arguments": {}}, {"name": "f"}])"),
            "||f {}|f {}");
  EXPECT_EQ(
      calls_in(ToolSyntax::MistralList, R"([TOOL_CALLS] [{"name": "f", "arguments": {"n": 2}}])"),
      R"(||f {"n": 2})");
  EXPECT_EQ(calls_in(ToolSyntax::Mistral,
                     R"(a[TOOL_CALLS]f[ARGS]{"s": "[TOOL_CALLS]"}[TOOL_CALLS]f[CALL_ID]x[ARGS]{})"),
            R"(|a|f {"s": "[TOOL_CALLS]"}|f {})");
  EXPECT_EQ(calls_in(ToolSyntax::Llama, R"( {"name": "f", "parameters": {"n": 2}})"),
            R"(||f {"n": 2})");
}

TEST(AnswerParser, TakesEitherOfGranitesMarks) {
  EXPECT_EQ(calls_in(ToolSyntax::Granite, R"(a <<tool_call>[{"arguments": {}, "name": "f"}])"),
            "|a <|f {}");
}

TEST(AnswerParser, TypesTheArgumentsOfXmlByTheSchema) {
  std::string call = "<tool_call>\n<function=f>\n";
  for (const auto& [key, value] : {std::pair("s", " 12\n"),
                                   {"n", "12"},
                                   {"b", "True"},
                                   {"e", "1"},
                                   {"o", "None"},
                                   {"x", "[1]"},
                                   {"y", "a b"}})
    call.append("<parameter=").append(key).append(">\n").append(value).append("\n</parameter>\n");
  EXPECT_EQ(calls_in(ToolSyntax::Xml, call + "</function>\n</tool_call>"),
            R"(||f {"s": " 12\n", "n": 12, "b": true, "e": "1", "o": null, "x": [1], "y": "a b"})");
}

TEST(AnswerParser, ReadsGlmsCalls) {
  EXPECT_EQ(
      calls_in(
          ToolSyntax::Glm,
          "a<tool_call>f<arg_key>s</arg_key><arg_value> 1\n</arg_value>\n<arg_key>l</arg_key>\n"
          "<arg_value>[{}]</arg_value>\n</tool_call><tool_call>g\n</tool_call>"),
      R"(|a|f {"s": " 1\n", "l": [{}]}|g {})");
}

TEST(AnswerParser, DropsTheSpacesThatAGrammarAllowsAroundAValue) {
  const auto value = [](const std::string& key, const char* text) {
    return calls_in(ToolSyntax::Glm, "<tool_call>f<arg_key>" + key + "</arg_key><arg_value>" +
                                         text + "</arg_value>");
  };
  EXPECT_EQ(value("e", " 1\n"), R"(||f {"e": "1"})");
  EXPECT_EQ(value("e", "null"), R"(||f {"e": null})");
  EXPECT_EQ(value("p", "\t12 "), R"(||f {"p": "12"})");
}

TEST(AnswerParser, ReadsGemmasCallsAndChannel) {
  const auto gemma = [](std::string_view answer) {
    return calls_in(ToolSyntax::Gemma, replace_all(answer, "`", R"(<|"|>)"));
  };
  EXPECT_EQ(
      gemma(R"(<|tool_call>call:f{s:`"a",\}<tool_call|>`,l:[{v:[]}, -1.5e3,true,None]}<tool_call|>)"
            R"(<|tool_call>call:g.h{`a:b`:"\"", 'c d': ``}<tool_call|>)"),
      R"(||f {"s": "\"a\",\\}<tool_call|>", "l": [{"v": []}, -1.5e3, true, null]}|g.h {"a:b": "\"", "c d": ""})");
  EXPECT_EQ(gemma("<|channel>thought\nhm\n<channel|>a<channel|>b<|channel>thought\n<channel|>"),
            "hm|ab");
  EXPECT_EQ(gemma("<|channel>thought\nhm<|tool_call>call:f{}<tool_call|>"), "hm||f {}");
  EXPECT_EQ(
      parsed({.syntax = ToolSyntax::Gemma}, "<|channel>thought\nhm<channel|>a\n<|tool_call>\n"),
      "hm|a\n<|tool_call>\n");
}

TEST(AnswerParser, ReadsMiniMaxsNestedElements) {
  const auto minimax = [](std::string_view calls) {
    const AnswerFormat format = {"<mm:think>", "</mm:think>", false, ToolSyntax::MiniMax, kOneTool};
    return parsed(
        format,
        replace_all(std::string("</mm:think>a@<tool_call>\n").append(calls).append("@</tool_call>"),
                    "@", "]<]minimax[>["));
  };
  EXPECT_EQ(
      minimax(
          R"(@<invoke name="f">@<s><b>1</b>@</s>@<n>1@</n>@<l>@<item>@<item>2@</item>@<v>@</v>@</item>)"
          "@<item>@</item>@</l>@</invoke>\n"
          R"(@<invoke name="g">@<x>@<item>2@</item>@</x>@<y>@</y>@</invoke>@<invoke name="g">@</invoke>)"),
      R"(|a|f {"s": "<b>1</b>", "n": 1, "l": [{"item": "2", "v": []}, {}]}|g {"x": [2], "y": ""}|g {})");
  EXPECT_TRUE(minimax(R"(@<invoke name="f">@<s>1@</n>@</invoke>)").ends_with("</tool_call>"));
}

TEST(AnswerParser, ReadsHarmonysMessages) {
  const AnswerFormat format = {"<|channel|>analysis<|message|>", "<|end|>", false,
                               ToolSyntax::Harmony, kOneTool};
  const std::string next = "<|end|><|start|>assistant";
  const std::string reasoned = format.reasoning_opener + "hm" + next;
  EXPECT_EQ(
      parsed(format, reasoned + reasoned + "<|channel|>final <|constrain|>json<|message|>{}\n"),
      "hm\n\nhm|{}\n");
  for (const char* header :
       {"<|channel|>commentary to=functions.f <|constrain|>json",
        " to=functions.f<|channel|>commentary json", "<|channel|>analysis to=f"}) {
    EXPECT_EQ(parsed(format, reasoned + "<|channel|>commentary<|message|>Wait." + next + header +
                                 R"(<|message|>{"s":"<|end|>"})"),
              R"(hm|Wait.|f {"s": "<|end|>"})");
  }
  EXPECT_EQ(parsed(format, "<|channel|>commentary to=assistant<|channel|>analysis<|message|>hm"),
            "hm|");
  EXPECT_EQ(parsed(format, reasoned + "<|channel|>fin"), "hm|");
  EXPECT_EQ(parsed(format, "to be"), "|to be");
  const std::string broken = " to=functions.f<|message|>{";
  EXPECT_EQ(parsed(format, broken), "|" + broken);
}

TEST(AnswerParser, LeavesArgumentsThatNestTooDeeplyAsText) {
  const std::string deep = "<|tool_call>call:f{a:" + std::string(5000, '[') + "<tool_call|>";
  EXPECT_EQ(calls_in(ToolSyntax::Gemma, deep), "|" + deep);
}

TEST(AnswerParser, LeavesWhatIsMalformedAsText) {
  for (const auto& [syntax, text] :
       {std::pair(ToolSyntax::Json, "a\n<tool_call>{\"name\": \"f\", \"argu"),
        {ToolSyntax::Json, R"(<tool_call>{"name": "f", "arguments": 3}</tool_call> b)"},
        {ToolSyntax::Xml, "<tool_call><function=f><parameter=s>a</tool_call>"},
        {ToolSyntax::Granite, "<|tool_call|>[]"},
        {ToolSyntax::Glm, R"(<tool_call>{"name": "f"}</tool_call>)"},
        {ToolSyntax::Glm, "<tool_call>f<arg_key>s</arg_key></tool_call>"},
        {ToolSyntax::Gemma, "<|tool_call>call:f{s:word}<tool_call|>"},
        {ToolSyntax::Gemma, "<|tool_call>call:f<tool_call|>"},
        {ToolSyntax::Mistral, "[TOOL_CALLS]"},
        {ToolSyntax::Llama, R"({"name": "Ada"})"}}) {
    EXPECT_EQ(calls_in(syntax, text), std::string("|").append(text));
  }
  EXPECT_EQ(
      calls_in(ToolSyntax::Json, R"(<tool_call>?</tool_call><tool_call>{"name": "f"}</tool_call>)"),
      "|<tool_call>?</tool_call>|f {}");
}

}  // namespace
}  // namespace packdot
