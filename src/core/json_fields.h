#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/check.h"

namespace packdot {

/// The fields of a JSON object. One that is null counts as absent, and one with no default is
/// required.
class Fields {
  using Json = nlohmann::json;

 public:
  explicit Fields(const Json& object) : object_(object) {}

  /// The keys that are there, but that nothing has asked for.
  std::vector<std::string> unread() const {
    std::vector<std::string> keys;
    for (const auto& [key, value] : object_.items()) {
      if (!value.is_null() && !asked_.contains(key)) keys.push_back(key);
    }
    return keys;
  }

  const Json* find(const char* key) const {
    asked_.emplace(key);
    const auto field = object_.find(key);
    return field == object_.end() || field->is_null() ? nullptr : &*field;
  }

  /// Whether it is there, and null.
  bool is_null(const char* key) const { return object_.contains(key) && find(key) == nullptr; }
  /// For fields that cannot change the result.
  void ignore(std::initializer_list<const char*> keys) const {
    asked_.insert(keys.begin(), keys.end());
  }

  double number(const char* key, std::optional<double> fallback = {}) const {
    return get(key, fallback, &Json::is_number, "a number");
  }

  double positive(const char* key, std::optional<double> fallback = {}) const {
    const double value = number(key, fallback);
    check(value > 0 && value <= std::numeric_limits<float>::max(), "{} cannot be {}", key, value);
    return value;
  }

  int64_t count(const char* key, std::optional<int64_t> fallback = {}, int64_t least = 1) const {
    constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
    const double value = number(key, fallback);
    check(value >= static_cast<double>(least) && value <= kMost && value == std::trunc(value),
          "{} must be a whole number from {} to {}, not {}", key, least, kMost, value);
    return static_cast<int64_t>(value);
  }

  bool flag(const char* key, bool fallback) const {
    return get<bool>(key, fallback, &Json::is_boolean, "true or false");
  }

  std::string text(const char* key, const std::optional<std::string>& fallback = {}) const {
    return get(key, fallback, &Json::is_string, "a string");
  }

  Fields object(const char* key) const {
    return Fields(required(key, &Json::is_object, "an object"));
  }
  Fields object_or_empty(const char* key) const {
    static const Json kEmpty = Json::object();
    return find(key) != nullptr ? object(key) : Fields(kEmpty);
  }
  const Json& list(const char* key) const { return required(key, &Json::is_array, "a list"); }

  /// Refuses any value but the one that packdot implements.
  void expect(const char* key, double only) const {
    const double value = positive(key, only);
    check(std::abs(value - only) <= 1e-6 * only, "{} = {} is not supported, only {}", key, value,
          only);
  }

 private:
  const Json& required(const char* key, bool (Json::*is_kind)() const, const char* kind) const {
    const Json* field = find(key);
    if (field == nullptr) fail("{} is missing", key);
    check((field->*is_kind)(), "{} must be {}", key, kind);
    return *field;
  }

  template <class T>
  T get(const char* key, const std::optional<T>& fallback, bool (Json::*is_kind)() const,
        const char* kind) const {
    if (fallback && find(key) == nullptr) return *fallback;
    return required(key, is_kind, kind).template get<T>();
  }

  const Json& object_;
  mutable std::set<std::string> asked_;
};

}  // namespace packdot
