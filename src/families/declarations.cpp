#include "families/declarations.h"

#include <algorithm>
#include <limits>
#include <type_traits>

#include "core/check.h"

namespace packdot {
namespace {

template <class T>
bool is_zero(const T& value) {
  if constexpr (std::is_arithmetic_v<T> && !std::is_same_v<T, bool>) return value == 0;
  return false;
}

template <class T>
bool is_zero(const std::vector<T>& values) {
  return std::ranges::all_of(values, [](const T& value) { return is_zero(value); });
}

template <class T, class U>
T required(const std::string& key, std::optional<T> value, std::optional<U> fallback) {
  check(value || fallback, "the model's metadata has no {}", key);
  return value ? *value : *fallback;
}

}  // namespace

bool is_list(const Metadata::Value* value) {
  const auto has_elements = []<class T>(const T& stored) {
    if constexpr (requires { stored.empty(); })
      return !std::is_same_v<T, std::string> && !stored.empty();
    return false;
  };
  return value != nullptr && std::visit(has_elements, *value);
}

int Declarations::count(std::string_view key, int most, std::optional<int> fallback) const {
  const std::string& name = ask(key);
  const int64_t value = required(name, metadata_.integer(name), fallback);
  check_count(name, value, most);
  return static_cast<int>(value);
}

std::vector<int> Declarations::counts(std::string_view key, int layers, int most) const {
  const std::string& name = ask(key);
  if (!is_list(metadata_.find(name))) {
    std::vector<int> same(layers, count(key, most));
    return same;
  }
  const std::vector<int64_t> all = integers(key);
  check(std::ssize(all) == layers, "{} must have a number for each of the {} layers", name, layers);
  for (const int64_t each : all) check_count(name, each, most);
  return {all.begin(), all.end()};
}

double Declarations::real(std::string_view key, std::optional<double> fallback) const {
  const std::string& name = ask(key);
  const double value = required(name, metadata_.real(name), fallback);
  check(value >= 0 && value <= std::numeric_limits<float>::max(),
        "{} must be finite and at least 0, not {}", name, value);
  return value;
}

void Declarations::expect(std::string_view key, double supported) const {
  const double value = number(key).value_or(supported);
  check(value == supported, "{} is {}, but only {} is supported", ask(key), value, supported);
}

void Declarations::expect_flag(std::string_view key, bool supported) const {
  const bool value = flag(key, supported);
  check(value == supported, "{} is {}, but only {} is supported", ask(key), value, supported);
}

void Declarations::ignore(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) ask(key);
}

void Declarations::expect_no_others() const {
  for (const auto& [key, value] : metadata_.entries()) {
    if (!key.starts_with(prefix_) || asked_.contains(key)) continue;
    check(std::visit([](const auto& stored) { return is_zero(stored); }, value),
          "the setting {:.100} is not supported", key);
  }
}

}  // namespace packdot
