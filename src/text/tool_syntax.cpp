#include "text/tool_syntax.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <random>

#include "core/check.h"
#include "text/calls/harmony.h"
#include "text/calls/readers.h"

namespace packdot {
namespace {

using calls::kMistralArguments;
using calls::kMistralCalls;

constexpr std::array<CallSpelling, 10> kSpellings = {{
    {"", "<tool_call>\n{\"name\": \"", R"(", "arguments": )", "}\n</tool_call>", "\n", "",
     "<tool_call>", "</tool_call>"},
    {"", "<tool_call>\n<function=", ">\n", "\n</function>\n</tool_call>", "\n", "", "<tool_call>",
     "</tool_call>"},
    {"<|tool_call|>[", R"({"name": ")", R"(", "arguments": )", "}", ", ", "]", "<|tool_call|>", "",
     "<tool_call>"},
    {"[TOOL_CALLS][", R"({"name": ")", R"(", "arguments": )", "}", ", ", "]", kMistralCalls},
    {"", kMistralCalls, kMistralArguments, "", "", "", kMistralCalls},
    {"", R"({"name": ")", R"(", "parameters": )", "}"},
    {"", "<|tool_call>call:", "", "<tool_call|>", "", "", "<|tool_call>", "<tool_call|>"},
    {"", "<tool_call>", "", "</tool_call>", "", "", "<tool_call>", "</tool_call>"},
    {"]<]minimax[>[<tool_call>\n", R"(]<]minimax[>[<invoke name=")", R"(">)",
     "]<]minimax[>[</invoke>\n", "", "]<]minimax[>[</tool_call>", "]<]minimax[>[<tool_call>",
     "]<]minimax[>[</tool_call>"},
    {"", " to=functions.", "<|channel|>commentary json<|message|>", "", "", "", "", harmony::kEnd},
}};

std::vector<ToolCall> read_in_syntax(std::string_view text, const AnswerFormat& format) {
  switch (format.syntax) {
    case ToolSyntax::Xml: return {calls::read_xml(text, format.tools)};
    case ToolSyntax::Glm: return {calls::read_glm(text, format.tools)};
    case ToolSyntax::MiniMax: return calls::read_minimax(text, format.tools);
    case ToolSyntax::Gemma: return {calls::read_gemma(text)};
    case ToolSyntax::Harmony: return {harmony::read_call(text)};
    case ToolSyntax::Mistral: return calls::read_mistral(text);
    default: return calls::read_json(text);
  }
}

}  // namespace

const CallSpelling& spelling_of(ToolSyntax syntax) {
  return kSpellings.at(static_cast<size_t>(syntax));
}

std::optional<ToolSyntax> tool_syntax_of(std::string_view template_source) {
  const auto has = [&](std::string_view mark) {
    return template_source.find(mark) != std::string_view::npos;
  };
  if (has(harmony::kChannel) && has("<|call|>")) return ToolSyntax::Harmony;
  if (has("<|tool_call>") && has(calls::kGemmaQuote)) return ToolSyntax::Gemma;
  if (has(calls::kMiniMaxMark)) return ToolSyntax::MiniMax;
  if (has("<tool_call>") && has("<arg_key>")) return ToolSyntax::Glm;
  if (has("<tool_call>") && has("<parameter=")) return ToolSyntax::Xml;
  if (has("<tool_call>") && has("arguments")) return ToolSyntax::Json;
  if (has("<|tool_call|>")) return ToolSyntax::Granite;
  if (has(kMistralCalls))
    return has(kMistralArguments) ? ToolSyntax::Mistral : ToolSyntax::MistralList;
  if (has("<|start_header_id|>") && has(R"("parameters": )")) return ToolSyntax::Llama;
  return std::nullopt;
}

std::vector<ToolCall> read_calls(std::string_view text, const AnswerFormat& format) {
  std::vector<ToolCall> all;
  try {
    all = read_in_syntax(text, format);
  } catch (const Error&) {
    return {};
  }
  std::random_device random;
  for (ToolCall& call : all) {
    // Without a mark, only its name tells a call from an answer in JSON.
    const bool known = std::ranges::count(format.tools, call.name, &Tool::name) > 0;
    if (!known && format.syntax == ToolSyntax::Llama) return {};
    call.id = fmt::format("call_{:08x}{:08x}{:08x}", random(), random(), random());
  }
  return all;
}

}  // namespace packdot
