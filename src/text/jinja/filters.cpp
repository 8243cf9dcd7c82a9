#include <cmath>

#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace packdot::jinja {
namespace {

/// The item at a path such as "function.name". With no path, the value itself.
Value attribute(Value value, const Value& path) {
  spend(kStepCost);
  if (!path.is(Kind::String)) {
    return path.given() ? item(value, path) : value;
  }
  const Value names = call_method("split", path, {{U"."}});
  for (const Value& name : names.list()) {
    value = item(value, name);
  }
  return value;
}

/// The name of a filter or test among the arguments, and the arguments after it.
std::pair<std::string, Arguments> forwarded(const Arguments& arguments, size_t index) {
  check(index < arguments.positional.size(), "the name of a filter or test is missing");
  const auto name = arguments.positional.begin() + static_cast<ptrdiff_t>(index);
  spend(name->text().size() * kStepCost);
  return {to_utf8(name->text()), {{name + 1, arguments.positional.end()}, arguments.named}};
}

Value map(const Value& self, const Arguments& arguments) {
  List list = self.truthy() ? self.elements().list() : List();
  if (arguments.positional.empty()) {
    const auto [path, otherwise] = arguments.get("attribute", "default");
    for (Value& element : list) {
      const Value found = attribute(element, path);
      element = found.defined() ? found : otherwise;
    }
    return list;
  }
  const auto [name, rest] = forwarded(arguments, 0);
  check(name != "map", "'map' of 'map' is not supported");
  for (Value& element : list) {
    element = call_filter(name, element, rest);
  }
  return list;
}

template <bool kKeep, bool kByAttribute>
Value select(const Value& self, const Arguments& arguments) {
  check(!kByAttribute || !arguments.positional.empty(), "the name of an attribute is missing");
  const bool tested = arguments.positional.size() > size_t{kByAttribute};
  const auto test =
      tested ? forwarded(arguments, kByAttribute) : std::pair<std::string, Arguments>();
  List list = self.truthy() ? self.elements().list() : List();
  std::erase_if(list, [&](const Value& element) {
    spend(kStepCost * (2 + arguments.positional.size()));
    const Value subject = attribute(element, kByAttribute ? arguments.positional[0] : Value());
    return (tested ? call_test(test.first, subject, test.second) : subject.truthy()) != kKeep;
  });
  return list;
}

/// What sorting and `unique` compare. They ignore case unless told otherwise.
Value sort_key(const Value& element, const Value& path, const Value& case_sensitive) {
  const Value key = attribute(element, path);
  return key.is(Kind::String) && !case_sensitive.truthy() ? call_method("lower", key) : key;
}

Value sort(const Value& self, const Arguments& arguments) {
  const auto [reverse, case_sensitive, path] =
      arguments.get("reverse", "case_sensitive", "attribute");
  List list = self.elements().list();
  Dict keyed;
  for (const Value& element : list) {
    keyed.emplace_back(sort_key(element, path, case_sensitive), element);
  }
  std::ranges::stable_sort(keyed, [descending = reverse.truthy()](const auto& a, const auto& b) {
    return descending ? less(b.first, a.first) : less(a.first, b.first);
  });
  std::ranges::transform(keyed, list.begin(), &Dict::value_type::second);
  return list;
}

Value dictsort(const Value& self, const Arguments& arguments) {
  const auto [case_sensitive, by, reverse] = arguments.get("case_sensitive", "by", "reverse");
  return sort(call_method("items", self), {{reverse, case_sensitive, int64_t{by == U"value"}}});
}

template <bool kLargest>
Value extreme(const Value& self, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.get("case_sensitive", "attribute");
  return item(sort(self, {{kLargest, case_sensitive, path}}), int64_t{0});
}

Value unique(const Value& self, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.get("case_sensitive", "attribute");
  const Value elements = self.elements();
  List seen;
  List list;
  for (const Value& element : elements.list()) {
    const Value key = sort_key(element, path, case_sensitive);
    if (std::ranges::find(seen, key) == seen.end()) {
      seen.push_back(key);
      list.push_back(element);
    }
  }
  return list;
}

Value sum(const Value& self, const Arguments& arguments) {
  const auto [path, start] = arguments.get("attribute", "start");
  const Value elements = self.elements();
  Value total = start.defined() ? start : int64_t{0};
  for (const Value& element : elements.list()) {
    total = arithmetic("+", total, attribute(element, path));
  }
  return total;
}

Value join_items(const Value& self, const Arguments& arguments) {
  const auto [separator, path] = arguments.get("d", "attribute");
  List parts = self.elements().list();
  for (Value& part : parts) {
    part = to_string(attribute(part, path));
  }
  return call_method("join", to_string(separator), {.positional = {Value(std::move(parts))}});
}

template <int64_t kIndex>
Value element_at(const Value& self, const Arguments& /*arguments*/) {
  return item(self.elements(), kIndex);
}

Value length(const Value& self, const Arguments& /*arguments*/) {
  return int64_t{self.is(Kind::String) ? std::ssize(self.text())
                                       : std::ssize(self.elements().list())};
}

Value to_list(const Value& self, const Arguments& /*arguments*/) { return self.elements().list(); }

Value reverse(const Value& self, const Arguments& /*arguments*/) {
  return slice(self.is(Kind::String) ? self : self.elements(), {}, {}, int64_t{-1});
}

Value items(const Value& self, const Arguments& /*arguments*/) {
  return self.defined() ? call_method("items", self) : List();
}

Value or_default(const Value& self, const Arguments& arguments) {
  const auto [otherwise, if_false] = arguments.get("default_value", "boolean");
  if (if_false.truthy() ? self.truthy() : self.defined()) {
    return self;
  }
  return otherwise.defined() ? otherwise : U"";
}

Value string(const Value& self, const Arguments& /*arguments*/) { return to_string(self); }

Value trim(const Value& self, const Arguments& arguments) {
  return call_method("strip", to_string(self), arguments);
}

/// A number of spaces, or a string.
Text indentation(const Value& width) {
  return (width.is(Kind::String) ? width : arithmetic("*", U" ", width)).text();
}

Value indent(const Value& self, const Arguments& arguments) {
  const auto [width, first, blank] = arguments.get("width", "first", "blank");
  const Text spaces = indentation(width.defined() ? width : int64_t{4});
  const Value lines = call_method("split", self, {{U"\n"}});
  Text text;
  for (const Value& line : lines.list()) {
    const bool is_first = &line == lines.list().data();
    append(text, is_first ? U"" : U"\n");
    append(text, (is_first ? first.truthy() : blank.truthy() || line.truthy()) ? spaces : Text());
    append(text, line.text());
  }
  return text;
}

/// transformers' own, which unlike Jinja's keeps the order of keys and does not escape HTML.
Value tojson(const Value& self, const Arguments& arguments) {
  const auto [ensure_ascii, width, separators, sort_keys] =
      arguments.get("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ensure_ascii = ensure_ascii.truthy(), .sort_keys = sort_keys.truthy()};
  if (width.given()) {
    style.indent = indentation(width);
    style.comma.pop_back();  // no space before a line break
  }
  if (separators.given()) {
    style.comma = item(separators, int64_t{0}).text();
    style.colon = item(separators, int64_t{1}).text();
  }
  return to_json(self, style);
}

template <class Number>
Value to_number(const Value& self, const Arguments& arguments) {
  const auto [otherwise] = arguments.get("default");
  double real = self.is_number() ? self.real() : NAN;
  if (self.is(Kind::String)) {
    spend(self.text().size() * sizeof(char32_t));
    real = parse_real(to_utf8(trim(self, {}).text())).value_or(NAN);
  }
  if (std::abs(real) < (std::is_integral_v<Number> ? 0x1p63 : INFINITY)) {
    return static_cast<Number>(real);
  }
  return otherwise.defined() ? otherwise : Number{0};
}

Value absolute(const Value& self, const Arguments& /*arguments*/) {
  return self.real() < 0 ? arithmetic("-", int64_t{0}, self) : self;
}

constexpr NamedBuiltin kFilters[] = {
    {"abs", absolute},
    {"count", length},
    {"d", or_default},
    {"default", or_default},
    {"dictsort", dictsort},
    {"first", element_at<0>},
    {"float", to_number<double>},
    {"indent", indent},
    {"int", to_number<int64_t>},
    {"items", items},
    {"join", join_items},
    {"last", element_at<-1>},
    {"length", length},
    {"list", to_list},
    {"map", map},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"reverse", reverse},
    {"safe", string},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"sort", sort},
    {"string", string},
    {"sum", sum},
    {"tojson", tojson},
    {"trim", trim},
    {"unique", unique},
};

constexpr std::string_view kStringMethodFilters[] = {"capitalize", "lower", "replace", "title",
                                                     "upper"};

}  // namespace

Value call_filter(std::string_view name, const Value& self, const Arguments& arguments) {
  spend(kStepCost * (1 + arguments.positional.size()));
  if (const Builtin filter = find_builtin(kFilters, name)) {
    return filter(self, arguments);
  }
  check(std::ranges::count(kStringMethodFilters, name) > 0, "the filter '{:.40}' is not supported",
        name);
  return call_method(name, to_string(self), arguments);
}

}  // namespace packdot::jinja
