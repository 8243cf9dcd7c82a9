#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/unicode.h"

namespace packdot::jinja {
namespace {

template <bool kLeft, bool kRight>
Value strip(const Value& self, const Arguments& arguments) {
  const Value chars = arguments.get("chars")[0];
  const auto strips = [&](char32_t c) {
    spend(sizeof c);
    return chars.given() ? search(chars.text(), {&c, 1}) != Text::npos : is_space(c);
  };
  TextView text = self.text();
  while (kLeft && !text.empty() && strips(text.front())) {
    text.remove_prefix(1);
  }
  while (kRight && !text.empty() && strips(text.back())) {
    text.remove_suffix(1);
  }
  return text.size() == self.text().size() ? self : text;
}

template <bool kAtStart>
Value has_affix(const Value& self, const Arguments& arguments) {
  const Value affixes = arguments.get("affix")[0];
  const auto has = [&](const Value& affix) {
    spend(kStepCost + affix.text().size());
    return kAtStart ? self.text().starts_with(affix.text()) : self.text().ends_with(affix.text());
  };
  return affixes.is_list() ? std::ranges::any_of(affixes.list(), has) : has(affixes);
}

/// A negative `most` sets no limit on the number of cuts.
List split_at(TextView text, TextView separator, int64_t most) {
  check(!separator.empty(), "cannot split at an empty separator");
  List parts;
  for (size_t at = 0; std::ssize(parts) != most && (at = search(text, separator)) != Text::npos;) {
    parts.emplace_back(text.substr(0, at));
    text.remove_prefix(at + separator.size());
  }
  parts.emplace_back(text);
  return parts;
}

List split_words(TextView text, int64_t most) {
  spend(text.size() * sizeof(char32_t));
  List parts;
  for (auto at = text.begin(); (at = std::find_if_not(at, text.end(), is_space)) != text.end();) {
    const auto end =
        std::ssize(parts) == most ? text.end() : std::find_if(at, text.end(), is_space);
    parts.emplace_back(Text(at, end));
    at = end;
  }
  return parts;
}

Value split(const Value& self, const Arguments& arguments) {
  const auto [separator, limit] = arguments.get("sep", "maxsplit");
  const int64_t most = limit.given() ? limit.integer() : -1;
  return separator.given() ? split_at(self.text(), separator.text(), most)
                           : split_words(self.text(), most);
}

Value reversed(const Value& value) {
  return value.given() ? slice(value, {}, {}, int64_t{-1}) : value;
}

Value rsplit(const Value& self, const Arguments& arguments) {
  const auto [separator, limit] = arguments.get("sep", "maxsplit");
  List parts = reversed(split(reversed(self), {{reversed(separator), limit}})).list();
  std::ranges::transform(parts, parts.begin(), reversed);
  return parts;
}

Value join(const Value& self, const Arguments& arguments) {
  const Value parts = arguments.get("iterable")[0].elements();
  Text text;
  for (const Value& part : parts.list()) {
    spend(kStepCost);
    if (&part != parts.list().data()) {
      append(text, self.text());
    }
    append(text, part.text());
  }
  return text;
}

Value replace(const Value& self, const Arguments& arguments) {
  const auto [from, to, count] = arguments.get("old", "new", "count");
  const Value parts = split_at(self.text(), from.text(), count.given() ? count.integer() : -1);
  return join(to, {.positional = {parts}});
}

Value find(const Value& self, const Arguments& arguments) {
  const size_t at = search(self.text(), arguments.get("sub")[0].text());
  return at == Text::npos ? int64_t{-1} : static_cast<int64_t>(at);
}

Value count(const Value& self, const Arguments& arguments) {
  return int64_t{std::ssize(split_at(self.text(), arguments.get("sub")[0].text(), -1)) - 1};
}

/// Takes only "{}" fields.
Value format(const Value& self, const Arguments& arguments) {
  const List parts = split_at(self.text(), U"{}", -1);
  check(parts.size() <= arguments.positional.size() + 1, "'format' has too few arguments");
  Text text;
  for (size_t i = 0; i < parts.size(); ++i) {
    check(parts[i].text().find_first_of(U"{}") == Text::npos,
          "'format' is supported only with fields written as {{}}");
    print(i > 0 ? arguments.positional[i - 1] : Value(), text);
    print(parts[i], text);
  }
  return text;
}

enum class Case : uint8_t { Lower, Upper, Capitalize, Title };

template <Case kCase>
Value change_case(const Value& self, const Arguments& /*arguments*/) {
  Text text = self.text();
  spend(text.size() * kStepCost / 2);
  bool upper = kCase != Case::Lower;
  for (char32_t& c : text) {
    const char32_t code = code_of(c);
    c = (c & kVerbatim) | (upper ? to_upper(code) : to_lower(code));
    const bool cased = to_upper(code) != to_lower(code);
    upper = kCase == Case::Upper || (kCase == Case::Title && !cased);
  }
  return text;
}

Value get(const Value& self, const Arguments& arguments) {
  const auto [key, otherwise] = arguments.get("key", "default");
  if (const Value* found = self.find(key)) {
    return *found;
  }
  return otherwise.defined() ? otherwise : nullptr;
}

Value keys(const Value& self, const Arguments& /*arguments*/) { return self.elements(); }

template <bool kWithKeys>
Value values(const Value& self, const Arguments& /*arguments*/) {
  List list;
  for (const auto& [key, value] : self.dict()) {
    list.push_back(kWithKeys ? Value(List{key, value}, Kind::Tuple) : value);
  }
  return list;
}

constexpr NamedBuiltin kStringMethods[] = {
    {"capitalize", change_case<Case::Capitalize>},
    {"count", count},
    {"endswith", has_affix<false>},
    {"find", find},
    {"format", format},
    {"join", join},
    {"lower", change_case<Case::Lower>},
    {"lstrip", strip<true, false>},
    {"replace", replace},
    {"rsplit", rsplit},
    {"rstrip", strip<false, true>},
    {"split", split},
    {"startswith", has_affix<true>},
    {"strip", strip<true, true>},
    {"title", change_case<Case::Title>},
    {"upper", change_case<Case::Upper>},
};

constexpr NamedBuiltin kDictMethods[] = {
    {"get", get}, {"items", values<true>}, {"keys", keys}, {"values", values<false>}};

}  // namespace

Value call_method(std::string_view name, const Value& self, const Arguments& arguments) {
  Builtin method = nullptr;
  if (self.is(Kind::String)) {
    method = find_builtin(kStringMethods, name);
  } else if (self.is(Kind::Dict)) {
    method = find_builtin(kDictMethods, name);
  }
  if (method == nullptr) {
    fail("the method '{}' of {} is not supported", name, self.describe());
  }
  return method(self, arguments);
}

}  // namespace packdot::jinja
