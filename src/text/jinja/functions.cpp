#include <ctime>

#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace packdot::jinja {
namespace {

template <Kind kKind>
Value make_dict(const Value& /*self*/, const Arguments& arguments) {
  Dict dict;
  for (const Value& initial : arguments.positional) {
    for (const auto& [key, value] : initial.dict()) {
      put(dict, key, value);
    }
  }
  for (const auto& [name, value] : arguments.named) {
    put(dict, from_utf8(name), value);
  }
  return {std::move(dict), kKind};
}

Value range(const Value& /*self*/, const Arguments& arguments) {
  constexpr size_t kMaxSize = 100'000;  // as in Jinja's sandbox
  const auto [first, second, third] = arguments.get("start", "stop", "step");
  const int64_t stop = (second.defined() ? second : first).integer();
  const int64_t step = third.defined() ? third.integer() : 1;
  check(step != 0, "a range's step cannot be zero");
  List list;
  for (int64_t i = second.defined() ? first.integer() : 0; step > 0 ? i < stop : i > stop;
       i = arithmetic("+", i, step).integer()) {
    check(list.size() < kMaxSize, "a range is longer than the limit of {}", kMaxSize);
    list.emplace_back(i);
  }
  return list;
}

Value raise_exception(const Value& /*self*/, const Arguments& arguments) {
  fail("{}", to_utf8(to_string(arguments.get("message")[0]).text()));
}

Value strftime_now(const Value& /*self*/, const Arguments& arguments) {
  const std::string format = to_utf8(arguments.get("format")[0].text());
  std::array<char, 256> text{};
  spend(100 * kStepCost + format.size() * sizeof(char32_t));
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  const size_t size =
      std::strftime(text.data(), text.size(), format.c_str(), localtime_r(&now, &local));
  check(size > 0 || format.empty(), "a date is longer than the limit of {} bytes", text.size());
  return from_utf8({text.data(), size});
}

constexpr NamedBuiltin kFunctions[] = {
    {"dict", make_dict<Kind::Dict>},      {"namespace", make_dict<Kind::Namespace>},
    {"raise_exception", raise_exception}, {"range", range},
    {"strftime_now", strftime_now},
};

}  // namespace

Builtin find_function(std::string_view name) { return find_builtin(kFunctions, name); }

void Arguments::bind(std::span<const std::string_view> names, std::span<Value> values) const {
  check(positional.size() <= names.size(), "a call has {} arguments, but at most {} are supported",
        positional.size(), names.size());
  std::ranges::copy(positional, values.begin());
  for (const auto& [name, value] : named) {
    spend(kStepCost + names.size() * name.size());
    const auto found = std::ranges::find(names, name);
    check(found != names.end(), "the argument '{}' is not supported", name);
    values[found - names.begin()] = value;
  }
}

}  // namespace packdot::jinja
