#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "text/jinja/budget.h"
#include "text/jinja/print.h"

namespace packdot::jinja {
namespace {

double real_arithmetic(std::string_view op, double a, double b) {
  if (op == "+" || op == "-") {
    return op == "+" ? a + b : a - b;
  }
  if (op == "*" || op == "**") {
    return op == "*" ? a * b : std::pow(a, b);
  }
  check(b != 0, "division by zero");
  if (op == "/") {
    return a / b;
  }
  return op == "//" ? std::floor(a / b) : a - b * std::floor(a / b);
}

Value number_arithmetic(std::string_view op, const Value& left, const Value& right) {
  const double real = real_arithmetic(op, left.real(), right.real());
  check(std::isfinite(real), "the result of '{}' is not a finite number", op);
  if (!left.is_integral() || !right.is_integral() || op == "/" ||
      (op == "**" && right.integer() < 0)) {
    return real;
  }
  // Below this, doubles hold integers exactly.
  check(std::max({std::abs(left.real()), std::abs(right.real()), std::abs(real)}) < 0x1p52,
        "integers beyond 2^52 are not supported");
  return static_cast<int64_t>(std::llround(real));
}

Value concatenate(const Value& left, const Value& right) {
  if (left.is_list()) {
    List list;
    list.reserve(left.list().size() + right.list().size());
    for (const List* part : {&left.list(), &right.list()})
      list.insert(list.end(), part->begin(), part->end());
    return {std::move(list), left.kind()};
  }
  Text text;
  text.reserve(left.text().size() + right.text().size());
  append(text, left.text());
  append(text, right.text());
  return text;
}

Value repeat(const Value& sequence, int64_t count) {
  if (count <= 0) {
    return sequence.is_list() ? Value(List(), sequence.kind()) : Value(U"");
  }
  const Value half = repeat(sequence, count / 2);
  const Value even = concatenate(half, half);
  return count % 2 == 0 ? even : concatenate(even, sequence);
}

bool is_sequence(const Value& value) { return value.is_list() || value.is(Kind::String); }

int64_t length(const Value& sequence) {
  return sequence.is_list() ? std::ssize(sequence.list()) : std::ssize(sequence.text());
}

bool contains(const Value& container, const Value& part) {
  if (container.is(Kind::String)) {
    return search(container.text(), part.text()) != Text::npos;
  }
  if (container.is(Kind::Dict)) {
    return container.find(part) != nullptr;
  }
  const Value elements = container.elements();
  return std::ranges::find(elements.list(), part) != elements.list().end();
}

}  // namespace

Value arithmetic(std::string_view op, const Value& left, const Value& right) {
  if (op == "~") {
    return concatenate(to_string(left), to_string(right));
  }
  if (left.is_number() && right.is_number()) {
    return number_arithmetic(op, left, right);
  }
  if (op == "+" && is_sequence(left) && left.kind() == right.kind()) {
    return concatenate(left, right);
  }
  if (op == "*" && is_sequence(left) != is_sequence(right)) {
    return is_sequence(left) ? repeat(left, right.integer()) : repeat(right, left.integer());
  }
  fail("'{}' is not supported between {} and {}", op, left.describe(), right.describe());
}

bool less(const Value& left, const Value& right) {
  spend(kStepCost);
  if (left.is_number()) {
    return left.real() < right.real();
  }
  if (left.is_list()) {
    return std::ranges::lexicographical_compare(left.list(), right.list(), less);
  }
  spend(std::min(left.text().size(), right.text().size()));
  return left.text() < right.text();
}

bool compare(std::string_view op, const Value& left, const Value& right) {
  if (op == "==" || op == "!=") {
    return (left == right) == (op == "==");
  }
  if (op == "in" || op == "not in") {
    return contains(right, left) == (op == "in");
  }
  if (op == "<" || op == ">=") {
    return less(left, right) == (op == "<");
  }
  return less(right, left) == (op == ">");
}

Value item(const Value& value, const Value& key, Undefined missing) {
  if (!value.defined()) {
    fail("cannot look inside {}", value.describe());
  }
  if (value.has_fields()) {
    const Value* found = value.find(key);
    return found != nullptr ? *found : missing;
  }
  if (!is_sequence(value) || !key.is_integral()) {
    return missing;
  }
  const int64_t index = key.integer() + (key.integer() < 0 ? length(value) : 0);
  if (index < 0 || index >= length(value)) {
    return missing;
  }
  return value.is_list() ? value.list()[index] : Value(Text(1, value.text()[index]));
}

Value slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  const int64_t size = length(value);
  const int64_t stride = step.given() ? std::clamp(step.integer(), -size - 1, size + 1) : 1;
  check(stride != 0, "a slice's step cannot be zero");
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = low + size;
  const auto bound = [&](const Value& index, int64_t otherwise) {
    return index.given() ? std::clamp(index.integer() + (index.integer() < 0 ? size : 0), low, high)
                         : otherwise;
  };
  const int64_t first = bound(start, stride > 0 ? low : high);
  const int64_t last = bound(stop, stride > 0 ? high : low);
  const auto pick = [&]<class Sequence>(const Sequence& from) {
    Sequence picked;
    for (int64_t i = first; stride > 0 ? i < last : i > last; i += stride) {
      picked.push_back(from[i]);
    }
    return picked;
  };
  return value.is_list() ? Value(pick(value.list()), value.kind()) : Value(pick(value.text()));
}

}  // namespace packdot::jinja
