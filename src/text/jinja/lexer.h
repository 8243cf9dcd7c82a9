#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace packdot::jinja {

struct Lexeme {
  enum class Type : uint8_t { Data, Name, String, Number, Symbol, End };

  Type type = Type::End;
  /// A string's is its value. The delimiters of tags are symbols.
  std::string text;
  int line = 0;
};

/// Cuts up a template as Jinja does with trim_blocks and lstrip_blocks. The last lexeme is End.
std::vector<Lexeme> lex(std::string_view source);

}  // namespace packdot::jinja
