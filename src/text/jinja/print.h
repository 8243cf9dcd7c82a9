#pragma once

#include <optional>

#include "text/jinja/value.h"

namespace packdot::jinja {

/// Appends what Python's str gives.
void print(const Value& value, Text& out);
/// The same, as a string value.
Value to_string(const Value& value);

/// The arguments of Python's json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<Text> indent;
  Text comma = U", ";
  Text colon = U": ";
};

Text to_json(const Value& value, const JsonStyle& style);

}  // namespace packdot::jinja
