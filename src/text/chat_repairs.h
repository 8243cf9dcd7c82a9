// What the templates of gpt-oss and Gemma 4 leave to their callers.
#pragma once

#include <span>
#include <vector>

#include "packdot/chat.h"
#include "text/jinja/text.h"

namespace packdot {

/// gpt-oss's template writes only the first call of a message, and credits every result to the last
/// call before it. So each call gets a message of its own, which its result follows.
std::vector<ChatMessage> with_single_calls(std::span<const ChatMessage> messages);

/// That template refuses an answer that still has its channels, and one that has both reasoning and
/// text before a call. This is the same answer in a form that it takes.
ChatMessage harmony_answer(ChatMessage answer);

/// gpt-oss has no switch for its reasoning, so the prompt itself leads past it. Unless the answer
/// `may_call`, that is into its text.
void skip_harmony_reasoning(jinja::Text& prompt, bool may_call);

/// Gemma 4's template closes a turn that has both text and calls, and then opens no other.
void reopen_gemma_turn(jinja::Text& prompt);

/// Whether the template has written `mark` at the end of the prompt, rather than a message.
bool ends_with_mark(jinja::TextView prompt, std::string_view mark);

}  // namespace packdot
