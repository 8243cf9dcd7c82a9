// Functions that a model may call, and the form of an answer that reasons or calls them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace packdot {

struct Tool {
  std::string name;
  std::string description;
  std::string parameters;  ///< the JSON schema of an object; empty if there are none
  bool strict = false;     ///< calls must keep to the schema
};

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  ///< a JSON object
};

/// How a family writes its calls.
enum class ToolSyntax : uint8_t {
  Json,         ///< <tool_call>{"name": …, "arguments": …}</tool_call>
  Xml,          ///< <tool_call><function=f><parameter=k>v</parameter></function></tool_call>
  Granite,      ///< <|tool_call|>[{"name": …, "arguments": …}]
  MistralList,  ///< [TOOL_CALLS][{"name": …, "arguments": …}]
  Mistral,      ///< [TOOL_CALLS]f[ARGS]{…}
  Llama,        ///< {"name": …, "parameters": …}, as the whole answer
  Gemma,        ///< <|tool_call>call:f{k:<|"|>v<|"|>}<tool_call|>
  Glm,          ///< <tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>
  MiniMax,  ///< <tool_call><invoke name="f"><k>v</k></invoke></tool_call>, with a mark before each
            ///< tag
  Harmony,  ///< gpt-oss's <|channel|>commentary to=functions.f<|message|>{…}
};

/// What is parsed out of an answer. By default, nothing is.
struct AnswerFormat {
  /// The marks around the reasoning with which it may begin.
  std::string reasoning_opener;
  std::string reasoning_closer;
  bool in_reasoning = false;  ///< the prompt has written the opener
  /// Gemma's and Harmony's channels are read even if there are no tools.
  ToolSyntax syntax = ToolSyntax::Json;
  std::vector<Tool> tools;
};

}  // namespace packdot
