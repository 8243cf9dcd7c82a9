#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "packdot/utf8.h"

namespace packdot {

struct Utf8Char {
  char32_t code = 0;
  /// Its bytes; if it is not valid, those that could have begun a character, and at least one.
  size_t size = 0;
  bool valid = false;
  /// Not valid only because the text ends too soon.
  bool unfinished = false;
};

/// The first character of `text`, which is not empty.
Utf8Char first_char(std::string_view text);
void append_utf8(std::string& text, char32_t code);
/// How many leading bytes are valid UTF-8.
size_t valid_prefix(std::string_view text);

/// Normalisation form C of valid UTF-8, in O(n log n).
std::string to_nfc(std::string_view text);
/// The mappings of one character to one.
char32_t to_upper(char32_t code);
char32_t to_lower(char32_t code);
/// A letter, mark, number, punctuation or symbol.
bool is_visible(char32_t code);

std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

}  // namespace packdot
