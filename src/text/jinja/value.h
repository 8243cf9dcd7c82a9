#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "text/jinja/text.h"

namespace packdot::jinja {

class Value;
struct Node;

using List = std::vector<Value>;
using Dict = std::vector<std::pair<Value, Value>>;  ///< in order of insertion

/// What a missing name, attribute or item gives. It prints as nothing, is false, and is empty.
struct Undefined {
  std::string_view name;
};

/// A macro, or if there is none the global function of that name.
struct Function {
  std::string_view name;
  const Node* macro = nullptr;
};

/// A Python value. Copies share it, and only a namespace can change.
class Value {
 public:
  enum class Kind : uint8_t {
    Undefined,
    None,
    Boolean,
    Integer,
    Float,
    String,
    List,
    Tuple,
    Dict,
    Namespace,
    Function
  };

  Value(Undefined undefined = {}) : data_(undefined) {}
  Value(std::nullptr_t) : kind_(Kind::None) {}
  Value(bool boolean) : kind_(Kind::Boolean), data_(int64_t{boolean}) {}
  Value(int64_t integer) : kind_(Kind::Integer), data_(integer) {}
  Value(double real) : kind_(Kind::Float), data_(real) {}
  Value(Function function) : kind_(Kind::Function), data_(function) {}
  Value(Text text);
  Value(TextView text) : Value(Text(text)) {}
  Value(const char32_t* text) : Value(Text(text)) {}
  Value(List list, Kind kind = Kind::List);
  Value(Dict dict, Kind kind = Kind::Dict);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool defined() const { return !is(Kind::Undefined); }
  /// Neither undefined nor none.
  bool given() const { return defined() && !is(Kind::None); }
  bool is_integral() const { return is(Kind::Boolean) || is(Kind::Integer); }
  bool is_number() const { return is_integral() || is(Kind::Float); }
  bool is_list() const { return is(Kind::List) || is(Kind::Tuple); }
  bool has_fields() const { return is(Kind::Dict) || is(Kind::Namespace); }
  /// For messages: "a string", "the undefined 'x'".
  std::string describe() const;

  // Each fails for a value of another kind.
  int64_t integer() const;
  double real() const;
  const Text& text() const;
  const List& list() const;
  const Dict& dict() const;
  const Function& function() const;

  bool truthy() const;
  /// What a loop goes over: elements, characters or keys. Gives a list.
  Value elements() const;
  /// The entry of a dictionary or namespace, or null.
  const Value* find(const Value& key) const;
  /// Sets an attribute of a namespace.
  void assign(const Value& name, Value value) const;

  bool operator==(const Value& other) const;

 private:
  void expect(bool holds, std::string_view wanted) const;
  void contain(const Value& part);

  Kind kind_ = Kind::Undefined;
  uint8_t depth_ = 0;
  std::variant<Undefined, int64_t, double, Function, std::shared_ptr<const Text>,
               std::shared_ptr<const List>, std::shared_ptr<Dict>>
      data_;
};

using Kind = Value::Kind;

/// Adds or replaces an entry.
void put(Dict& dict, const Value& key, Value value);

}  // namespace packdot::jinja
