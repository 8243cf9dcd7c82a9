#include "call.h"

#include <ctime>
#include <random>

#include "support.h"

namespace packdot::server {

std::string Writer::failure(const Value& error) { return event(error); }

std::vector<BlockWriter::Block> BlockWriter::blocks_of(const Response& response) {
  std::vector<Block> blocks;
  if (!response.reasoning.empty()) blocks.push_back({Kind::Reasoning, response.reasoning});
  if (!response.text.empty()) blocks.push_back({Kind::Text, response.text});
  for (const ToolCall& call : response.tool_calls)
    blocks.push_back({Kind::Call, call.arguments, call.id, call.name});
  return blocks;
}

std::string BlockWriter::part(size_t /*index*/, const Response& next, const Response& /*so_far*/) {
  std::string events;
  for (const Block& block : blocks_of(next)) {
    if (blocks_.empty() || blocks_.back().kind != block.kind || block.kind == Kind::Call) {
      if (!blocks_.empty()) events += close(blocks_.back());
      blocks_.push_back({block.kind, "", block.id, block.name});
      events += open(blocks_.back());
    }
    blocks_.back().text += block.text;
    events += extend(blocks_.back(), block.text);
  }
  if (next.done && !blocks_.empty()) events += close(blocks_.back());
  return events;
}

std::string to_text(const Value& value) {
  return value.dump(-1, ' ', false, Value::error_handler_t::replace);
}

std::string event(const Value& data) { return fmt::format("data: {}\n\n", to_text(data)); }

std::string named_event(const Value& data) {
  return fmt::format("event: {}\n{}", data.at("type").get<std::string>(), event(data));
}

std::string new_id(std::string_view prefix) {
  thread_local std::random_device random;
  return fmt::format("{}{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

int64_t seconds_now() { return std::time(nullptr); }

bool ran_out(const Response& response) {
  return response.reason == StopReason::Limit || response.reason == StopReason::ContextFull;
}

}  // namespace packdot::server
