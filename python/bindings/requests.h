#pragma once

#include "packdot/chat.h"

namespace packdot::python {

/// As read_chat_options, with `enable_thinking` besides.
ChatOptions chat_options_of(const Json& chat);

}  // namespace packdot::python
