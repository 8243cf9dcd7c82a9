// A conversation as a chat template sees it. All that a caller wrote is marked as verbatim.
#pragma once

#include <span>

#include "packdot/chat.h"
#include "text/jinja/value.h"

namespace packdot {

/// Which parts of using tools a template writes itself. The rest is put into the messages' text.
struct ToolSupport {
  ToolSyntax syntax = ToolSyntax::Json;
  bool definitions = true;
  bool calls = true;
  bool results = true;
  bool system = true;  ///< otherwise the first message of the user describes them
};

jinja::Value template_value(const Json& json);
/// None if there are none, or the template has no place for them.
jinja::Value template_tools(std::span<const Tool> tools, const ToolSupport& support);
jinja::List template_messages(std::span<const ChatMessage> messages, std::span<const Tool> tools,
                              const ToolSupport& support);

}  // namespace packdot
