#pragma once

#include "packdot/chat.h"

namespace packdot {

/// What the options demand of a whole answer of this format. Reasoning stays free.
Grammar answer_grammar(const AnswerFormat& format, const ChatOptions& options);

}  // namespace packdot
