#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

namespace packdot::jinja {
namespace {

template <Kind... kKinds>
Value is_one_of(const Value& self, const Arguments& /*arguments*/) {
  return (self.is(kKinds) || ...);
}

template <bool kTruth>
Value is_constant(const Value& self, const Arguments& /*arguments*/) {
  return self.is(Kind::Boolean) && self.truthy() == kTruth;
}

template <bool kOdd>
Value has_parity(const Value& self, const Arguments& /*arguments*/) {
  return (self.integer() % 2 != 0) == kOdd;
}

Value is_defined(const Value& self, const Arguments& /*arguments*/) { return self.defined(); }

Value is_divisible(const Value& self, const Arguments& arguments) {
  return !arithmetic("%", self, arguments.get("num")[0]).truthy();
}

Value is_same(const Value& self, const Arguments& arguments) {
  const auto [other] = arguments.get("other");
  return self.kind() == other.kind() && self == other;
}

constexpr Builtin kIsIterable =
    is_one_of<Kind::Undefined, Kind::String, Kind::List, Kind::Tuple, Kind::Dict>;

constexpr NamedBuiltin kTests[] = {
    {"boolean", is_one_of<Kind::Boolean>},
    {"callable", is_one_of<Kind::Function, Kind::Undefined>},
    {"defined", is_defined},
    {"divisibleby", is_divisible},
    {"even", has_parity<false>},
    {"false", is_constant<false>},
    {"float", is_one_of<Kind::Float>},
    {"integer", is_one_of<Kind::Integer>},
    {"iterable", kIsIterable},
    {"mapping", is_one_of<Kind::Dict>},
    {"none", is_one_of<Kind::None>},
    {"number", is_one_of<Kind::Boolean, Kind::Integer, Kind::Float>},
    {"odd", has_parity<true>},
    {"sameas", is_same},
    {"sequence", kIsIterable},
    {"string", is_one_of<Kind::String>},
    {"true", is_constant<true>},
    {"undefined", is_one_of<Kind::Undefined>},
};

/// The operator, then the other names of its test.
constexpr std::string_view kComparisons[][3] = {
    {"==", "eq", "equalto"},
    {"!=", "ne"},
    {"<", "lt", "lessthan"},
    {"<=", "le"},
    {">", "gt", "greaterthan"},
    {">=", "ge"},
    {"in"},
};

}  // namespace

bool call_test(std::string_view name, const Value& self, const Arguments& arguments) {
  if (const Builtin test = find_builtin(kTests, name)) {
    return test(self, arguments).truthy();
  }
  for (const auto& names : kComparisons) {
    if (!name.empty() && std::ranges::count(names, name) > 0) {
      return compare(names[0], self, arguments.get("other")[0]);
    }
  }
  fail("the test '{:.40}' is not supported", name);
}

}  // namespace packdot::jinja
