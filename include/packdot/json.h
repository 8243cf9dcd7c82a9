// Reading a request that arrives as JSON.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "packdot/export.h"

namespace packdot {

/// A value within a JSON document, which copies share. Objects keep the order of their keys. A
/// value of another kind than its reader asks for is refused by its path, as in "messages[2].role".
class PACKDOT_API Json {
 public:
  enum class Kind : uint8_t { Null, Flag, Number, Text, List, Object };

  /// Refuses bad syntax, and JSON beyond the limits of docs/limits.md, naming `source`.
  Json(std::string_view text, std::string_view source);
  /// Nothing in place of those refusals.
  static std::optional<Json> parse(std::string_view text);
  /// `text` as a JSON string. Bytes that are not UTF-8 become U+FFFD.
  static std::string quote(std::string_view text);

  Kind kind() const;
  bool is(Kind wanted) const { return kind() == wanted; }
  /// Whether it is there, and not null.
  explicit operator bool() const { return !is(Kind::Null); }
  std::string path() const;

  /// Null if the field is absent, or if this is null.
  Json operator[](std::string_view key) const;
  /// Both are empty for null.
  std::vector<Json> items() const;
  std::vector<std::pair<std::string, Json>> fields() const;

  /// For bool, int, int64_t, uint64_t, float, double, std::string, and std::vector<std::string>,
  /// which also takes one string alone.
  template <class T>
  T as() const {
    T value{};
    read(value);
    return value;
  }
  template <class T>
  std::optional<T> maybe() const {
    return *this ? std::optional(as<T>()) : std::nullopt;
  }
  std::string text() const;
  /// A whole number within these limits.
  int64_t integer(int64_t least, int64_t most = INT32_MAX) const;

  /// With a space after each comma and colon, and numbers as they were written.
  std::string dump() const;

 private:
  struct Node;
  class Builder;

  Json(const Json& parent, const Node* node, std::string absent = {});
  void read(bool& value) const;
  void read(int& value) const;
  void read(int64_t& value) const;
  void read(uint64_t& value) const;  ///< a negative number wraps around
  void read(float& value) const;
  void read(double& value) const;
  void read(std::string& value) const;
  void read(std::vector<std::string>& value) const;
  const Node& expect(Kind wanted, std::string_view name) const;

  std::shared_ptr<const Node> root_;  ///< a list of the document, whose text is the source's name
  const Node* node_;
  std::string absent_;  ///< if this is no part of the document, its path below node_
};

}  // namespace packdot
