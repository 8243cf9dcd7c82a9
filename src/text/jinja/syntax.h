#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace packdot::jinja {

/// An expression or a statement.
struct Node {
  // The comments give the children. An optional one that is absent is a Literal of Undefined.
  enum class Type : uint8_t {
    Literal,      ///< is `value`
    Variable,     ///< is called `name`
    List,         ///< elements
    Tuple,        ///< elements
    Dict,         ///< key, value, key, value, ...
    Item,         ///< object, key; `name` is the key if it was written after a dot
    Slice,        ///< object, start, stop, step
    Keyword,      ///< the value of the argument or parameter `name`
    Call,         ///< function, arguments
    Method,       ///< object, arguments of `name`
    Filter,       ///< operand, arguments of `name`
    Test,         ///< operand, arguments of `name`
    Not,          ///< operand
    And,          ///< left, right
    Or,           ///< left, right
    Arithmetic,   ///< left and right of the operator `name`
    Comparison,   ///< the first operand, then a Keyword for each operator and its right operand
    Conditional,  ///< condition, value, otherwise
    Capture,      ///< a Block, whose output is the value

    Block,     ///< statements
    Print,     ///< expression
    If,        ///< condition, Block, condition, Block, ...
    For,       ///< target, iterable, filter, body, else
    Set,       ///< target (a Variable, a Tuple of targets or an Item), value
    Macro,     ///< a Keyword for each parameter of `name`, then the body
    Break,     ///< none
    Continue,  ///< none
  };

  Type type = Type::Literal;
  int line = 0;
  int height = 0;
  std::string name;
  Value value;
  std::vector<Node> children;

  const Node& operator[](size_t index) const { return children[index]; }
};

/// Gives a template's Block.
Node parse(std::string_view source);

}  // namespace packdot::jinja
