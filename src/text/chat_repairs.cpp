#include "text/chat_repairs.h"

#include <fmt/format.h>

#include <algorithm>

#include "text/answer_parser.h"
#include "text/calls/harmony.h"
#include "text/tool_syntax.h"

namespace packdot {

std::vector<ChatMessage> with_single_calls(std::span<const ChatMessage> messages) {
  std::vector<ChatMessage> single;
  for (size_t next = 0; next < messages.size();) {
    const ChatMessage& message = messages[next++];
    single.push_back(message);
    if (message.tool_calls.size() < 2) continue;
    std::vector<ChatMessage> results;
    while (next < messages.size() && messages[next].role == "tool")
      results.push_back(messages[next++]);
    for (const ToolCall& call : message.tool_calls) {
      if (&call != message.tool_calls.data()) single.push_back({message.role});
      single.back().tool_calls = {call};
      const auto result = std::ranges::find_if(results, [&](const ChatMessage& each) {
        return each.tool_call_id == call.id || each.tool_call_id.empty();
      });
      if (result == results.end()) continue;
      single.push_back(std::move(*result));
      results.erase(result);
    }
    single.insert(single.end(), results.begin(), results.end());
  }
  return single;
}

ChatMessage harmony_answer(ChatMessage answer) {
  if (answer.content.starts_with(harmony::kChannel)) {
    AnswerParser parser(
        {.reasoning_opener = std::string(harmony::kAnalysis), .syntax = ToolSyntax::Harmony});
    AnswerParser::Parts parts = parser.push(answer.content, true);
    answer.reasoning += parts.reasoning;
    answer.content = std::move(parts.text);
  }
  if (!answer.tool_calls.empty() && !answer.reasoning.empty() && !answer.content.empty()) {
    answer.reasoning.append("\n\n").append(answer.content);
    answer.content.clear();
  }
  return answer;
}

void skip_harmony_reasoning(jinja::Text& prompt, bool may_call) {
  using namespace harmony;
  if (!ends_with_mark(prompt, kStart)) return;
  prompt += jinja::from_utf8(may_call ? fmt::format("{}{}{}", kAnalysis, kEnd, kStart)
                                      : std::string(kFinal));
}

void reopen_gemma_turn(jinja::Text& prompt) {
  const std::string opener = fmt::format("{}\n", kGemmaOpener);
  const size_t end = prompt.size() - (ends_with_mark(prompt, opener) ? opener.size() : 0);
  if (ends_with_mark(jinja::TextView(prompt).substr(0, end), "<turn|>\n"))
    prompt.insert(end, U"<|turn>model\n");
}

bool ends_with_mark(jinja::TextView prompt, std::string_view mark) {
  return prompt.ends_with(jinja::from_utf8(mark)) && (prompt.back() & jinja::kVerbatim) == 0;
}

}  // namespace packdot
