// The settings of a request that arrives as JSON.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/export.h"

namespace packdot {

/// The fields of a JSON object. One that is null counts as absent, and one with no fallback is
/// required. A field of another kind is refused by its key. Use it from one thread at a time.
class PACKDOT_API JsonObject {
 public:
  /// Refuses bad syntax, and JSON beyond the limits of docs/limits.md, naming `source`.
  JsonObject(std::string_view json, std::string_view source);

  bool has(const char* key) const;
  bool flag(const char* key, bool fallback) const;
  double number(const char* key) const;
  /// A whole number from `least` to 2³¹ - 1.
  int count(const char* key, std::optional<int> fallback = {}, int least = 1) const;
  std::string text(const char* key, const std::optional<std::string>& fallback = {}) const;
  /// A list of strings, or one alone.
  std::vector<std::string> texts(const char* key) const;
  JsonObject object(const char* key) const;
  /// A list as JSON, for a reader such as parse_messages.
  std::string list(const char* key) const;

 private:
  struct State;
  explicit JsonObject(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

}  // namespace packdot
