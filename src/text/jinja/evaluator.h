#pragma once

#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/syntax.h"

namespace packdot::jinja {

using Variables = std::vector<std::pair<std::string_view, Value>>;

/// Runs a parsed template. Building its variables counts toward the limits, so it is done here.
Text render(const Node& block, const std::function<Variables()>& variables);

}  // namespace packdot::jinja
