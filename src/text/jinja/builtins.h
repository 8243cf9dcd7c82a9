#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "core/check.h"
#include "text/jinja/value.h"

namespace packdot::jinja {

struct Arguments {
  List positional;
  std::vector<std::pair<std::string_view, Value>> named;

  /// Matches the arguments to parameters, leaving those without one undefined. Refuses any other.
  void bind(std::span<const std::string_view> names, std::span<Value> values) const;

  template <class... Names>
  std::array<Value, sizeof...(Names)> get(Names... names) const {
    std::array<Value, sizeof...(Names)> values;
    bind(std::array<std::string_view, sizeof...(Names)>{names...}, values);
    return values;
  }
};

/// A filter, a test or a method. A global function ignores `self`.
using Builtin = Value (*)(const Value& self, const Arguments& arguments);

struct NamedBuiltin {
  std::string_view name;
  Builtin call;
};

/// Gives null for a name that is not in the table.
inline Builtin find_builtin(std::span<const NamedBuiltin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &NamedBuiltin::name);
  return found == table.end() ? nullptr : found->call;
}

// Each refuses, by name, what is not supported.
Value call_filter(std::string_view name, const Value& self, const Arguments& arguments = {});
bool call_test(std::string_view name, const Value& self, const Arguments& arguments = {});
Value call_method(std::string_view name, const Value& self, const Arguments& arguments = {});

/// Gives null if there is no global function of that name.
Builtin find_function(std::string_view name);

}  // namespace packdot::jinja
