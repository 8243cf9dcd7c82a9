#pragma once

#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "packdot/metadata.h"

namespace packdot {

/// Whether a value is there, and an array with elements.
bool is_list(const Metadata::Value* value);

/// Reads the keys under one prefix and remembers which were asked for, so that none that could
/// change the result is passed over.
class Declarations {
 public:
  /// `prefix` ends in a dot.
  Declarations(const Metadata& metadata, std::string_view prefix)
      : metadata_(metadata), prefix_(prefix) {}

  std::optional<double> number(std::string_view key) const { return metadata_.real(ask(key)); }
  /// These two require a key that has no fallback.
  int count(std::string_view key, int most, std::optional<int> fallback = {}) const;
  double real(std::string_view key, std::optional<double> fallback = {}) const;
  /// One for each layer, from a list or from a number that holds for all.
  std::vector<int> counts(std::string_view key, int layers, int most) const;
  /// A multiplier, for which nothing or 0 stands for 1.
  float factor(std::string_view key) const {
    const auto value = static_cast<float>(real(key, 0));
    return value == 0 ? 1 : value;
  }
  bool flag(std::string_view key, bool fallback) const {
    return metadata_.boolean(ask(key)).value_or(fallback);
  }
  /// Null unless the key holds a list of them.
  const std::vector<bool>* flags(std::string_view key) const {
    return std::get_if<std::vector<bool>>(metadata_.find(ask(key)));
  }
  /// These two are empty if the key is absent.
  std::vector<int64_t> integers(std::string_view key) const {
    return metadata_.integers(ask(key)).value_or(std::vector<int64_t>());
  }
  std::vector<std::string> texts(std::string_view key) const {
    const std::vector<std::string>* all = metadata_.texts(ask(key));
    return all == nullptr ? std::vector<std::string>() : *all;
  }
  bool has(std::string_view key) const { return metadata_.find(ask(key)) != nullptr; }
  std::string text(std::string_view key, const char* fallback) const {
    return metadata_.text(ask(key)).value_or(fallback);
  }

  /// For a setting with one supported value.
  void expect(std::string_view key, double supported) const;
  void expect_flag(std::string_view key, bool supported) const;
  /// For settings that cannot change the result.
  void ignore(std::initializer_list<std::string_view> keys) const;
  /// Refuses every other key, unless it holds the 0 that converters write for "none".
  void expect_no_others() const;

 private:
  const std::string& ask(std::string_view key) const {
    return *asked_.insert(prefix_ + std::string(key)).first;
  }

  const Metadata& metadata_;
  std::string prefix_;
  mutable std::set<std::string> asked_;
};

}  // namespace packdot
