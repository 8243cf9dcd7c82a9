#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace packdot::jinja {

/// Applies an arithmetic operator or "~".
Value arithmetic(std::string_view op, const Value& left, const Value& right);
/// Applies a comparison, "in" or "not in".
bool compare(std::string_view op, const Value& left, const Value& right);
bool less(const Value& left, const Value& right);

/// Both `value[key]` and `value.key`. Gives `missing` if there is no such item.
Value item(const Value& value, const Value& key, Undefined missing = {});
/// `value[start:stop:step]`, where a bound that is not given takes its default.
Value slice(const Value& value, const Value& start, const Value& stop, const Value& step);

}  // namespace packdot::jinja
