#include "text/jinja/value.h"

#include <algorithm>
#include <array>

#include "core/check.h"
#include "text/jinja/budget.h"

namespace packdot::jinja {
namespace {

/// What a shared string or container takes beside its contents.
constexpr size_t kHeaderCost = 144;

void check_containable(const Value& part) {
  // This rules out cycles, and lets every value know its depth when it is built.
  check(!part.is(Kind::Namespace), "a namespace inside another value is not supported");
}

}  // namespace

Value::Value(Text text) : kind_(Kind::String) {
  spend(kHeaderCost + text.size() * sizeof(char32_t));
  text.shrink_to_fit();
  data_ = std::make_shared<const Text>(std::move(text));
}

Value::Value(List list, Kind kind) : kind_(kind) {
  spend(kHeaderCost + list.size() * sizeof(Value));
  for (const Value& element : list) {
    contain(element);
  }
  data_ = std::make_shared<const List>(std::move(list));
}

Value::Value(Dict dict, Kind kind) : kind_(kind) {
  spend(kHeaderCost + dict.size() * sizeof(Dict::value_type));
  for (const auto& [key, value] : dict) {
    contain(key);
    contain(value);
  }
  data_ = std::make_shared<Dict>(std::move(dict));
}

void Value::contain(const Value& part) {
  check_containable(part);
  check(part.depth_ < kMaxNesting, "values nest deeper than the limit of {}", kMaxNesting);
  depth_ = std::max<uint8_t>(depth_, part.depth_ + 1);
}

std::string Value::describe() const {
  constexpr std::array kNames = {
      "an undefined value", "none",   "a boolean", "an integer",   "a float",
      "a string",           "a list", "a tuple",   "a dictionary", "a namespace",
      "a function"};
  if (!defined() && !std::get<Undefined>(data_).name.empty()) {
    return fmt::format("the undefined '{}'", std::get<Undefined>(data_).name);
  }
  return kNames[static_cast<size_t>(kind_)];
}

void Value::expect(bool holds, std::string_view wanted) const {
  if (!holds) {
    fail("expected {}, not {}", wanted, describe());
  }
}

int64_t Value::integer() const {
  expect(is_integral(), "an integer");
  return std::get<int64_t>(data_);
}

double Value::real() const {
  expect(is_number(), "a number");
  return is_integral() ? static_cast<double>(integer()) : std::get<double>(data_);
}

const Text& Value::text() const {
  expect(is(Kind::String), "a string");
  return *std::get<std::shared_ptr<const Text>>(data_);
}

const List& Value::list() const {
  expect(is_list(), "a list");
  return *std::get<std::shared_ptr<const List>>(data_);
}

const Dict& Value::dict() const {
  expect(has_fields(), "a dictionary");
  return *std::get<std::shared_ptr<Dict>>(data_);
}

const Function& Value::function() const {
  expect(is(Kind::Function), "a function");
  return std::get<Function>(data_);
}

bool Value::truthy() const {
  switch (kind_) {
    case Kind::Boolean:
    case Kind::Integer:
    case Kind::Float: return real() != 0;
    case Kind::String: return !text().empty();
    case Kind::List:
    case Kind::Tuple: return !list().empty();
    case Kind::Dict: return !dict().empty();
    default: return given();
  }
}

Value Value::elements() const {
  if (is_list()) {
    return *this;
  }
  List elements;
  if (is(Kind::String)) {
    for (const char32_t c : text()) {
      elements.emplace_back(Text(1, c));
    }
  } else if (is(Kind::Dict)) {
    for (const auto& entry : dict()) {
      elements.push_back(entry.first);
    }
  } else {
    expect(!defined(), "something to loop over");
  }
  return elements;
}

const Value* Value::find(const Value& key) const {
  const auto found = std::ranges::find(dict(), key, &Dict::value_type::first);
  return found == dict().end() ? nullptr : &found->second;
}

void Value::assign(const Value& name, Value value) const {
  expect(is(Kind::Namespace), "a namespace");
  check_containable(value);
  put(*std::get<std::shared_ptr<Dict>>(data_), name, std::move(value));
}

bool Value::operator==(const Value& other) const {
  spend(kStepCost / 4);
  if (is_number() && other.is_number()) {
    return is_integral() && other.is_integral() ? integer() == other.integer()
                                                : real() == other.real();
  }
  if (kind_ != other.kind_) {
    return false;
  }
  switch (kind_) {
    case Kind::String:
      spend(std::min(text().size(), other.text().size()));
      return text() == other.text();
    case Kind::List:
    case Kind::Tuple: return list() == other.list();
    case Kind::Dict:
      return dict().size() == other.dict().size() &&
             std::ranges::all_of(dict(), [&](const auto& entry) {
               const Value* value = other.find(entry.first);
               return value != nullptr && *value == entry.second;
             });
    case Kind::Namespace: return &dict() == &other.dict();
    case Kind::Function: return function().name == other.function().name;
    default: return true;
  }
}

void put(Dict& dict, const Value& key, Value value) {
  const auto found = std::ranges::find(dict, key, &Dict::value_type::first);
  if (found == dict.end()) {
    dict.emplace_back(key, std::move(value));
  } else {
    found->second = std::move(value);
  }
}

}  // namespace packdot::jinja
