// A model's answer, whose first byte picks the format.
#include "fuzz/support.h"
#include "packdot/json.h"
#include "text/answer_parser.h"

using namespace packdot;
using namespace packdot::fuzz;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  const AnswerFormat format = {"<think>",
                               "</think>",
                               data[0] >= 128,
                               static_cast<ToolSyntax>(data[0] % 10),
                               {{"f", "", R"({"properties": {"s": {"type": "string"}}})"}}};
  const std::string_view answer = text_of(data + 1, size - 1);
  const AnswerParser::Parts whole = AnswerParser(format).push(answer, true);
  for (const ToolCall& call : whole.calls)
    require(Json(call.arguments, "they").is(Json::Kind::Object), "arguments are an object");

  AnswerParser parser(format);
  std::string text;
  size_t calls = 0;
  for (size_t i = 0; i <= answer.size(); ++i) {
    const AnswerParser::Parts parts = parser.push(answer.substr(i, 1), i == answer.size());
    text += parts.text;
    calls += parts.calls.size();
  }
  require(text == whole.text && calls == whole.calls.size(), "streaming changes nothing");
  return 0;
}
