#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "packdot/export.h"

namespace packdot {

/// A model's settings, as ordered GGUF keys and values.
class PACKDOT_API Metadata {
 public:
  template <class... T>
  using ScalarOrArray = std::variant<T..., std::vector<T>...>;
  using Value = ScalarOrArray<uint8_t, int8_t, uint16_t, int16_t, uint32_t, int32_t, float, bool,
                              std::string, uint64_t, int64_t, double>;
  using Entry = std::pair<std::string, Value>;

  const std::vector<Entry>& entries() const { return entries_; }
  const Value* find(std::string_view key) const;
  void set(std::string_view key, Value value);
  void erase(std::string_view key);

  // Each gives nothing for an absent key, and throws for a value of another kind. Numbers may be
  // stored in any type that holds them, or as an array whose elements are all equal.
  std::optional<int64_t> integer(std::string_view key) const;
  std::optional<double> real(std::string_view key) const;
  std::optional<bool> boolean(std::string_view key) const;
  std::optional<std::string> text(std::string_view key) const;
  std::optional<std::vector<int64_t>> integers(std::string_view key) const;
  std::optional<std::vector<float>> reals(std::string_view key) const;
  const std::vector<std::string>* texts(std::string_view key) const;

 private:
  size_t index_of(std::string_view key) const;

  std::vector<Entry> entries_;
  std::vector<size_t> hashes_;  ///< of the keys, which may be long and alike
};

}  // namespace packdot
