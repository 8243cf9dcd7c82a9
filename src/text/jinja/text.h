#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "packdot/tokenizer.h"

namespace packdot::jinja {

/// Set in each character that came from a message. It survives whatever a template does with the
/// string, so the output tells what the template wrote from what its user did.
constexpr char32_t kVerbatim = 1U << 30;

constexpr char32_t code_of(char32_t c) { return c & ~kVerbatim; }

/// Compares characters without their mark.
struct TextTraits : std::char_traits<char32_t> {
  static constexpr bool eq(char32_t a, char32_t b) { return code_of(a) == code_of(b); }
  static constexpr bool lt(char32_t a, char32_t b) { return code_of(a) < code_of(b); }
  static int compare(const char32_t* a, const char32_t* b, size_t size);
  static const char32_t* find(const char32_t* text, size_t size, char32_t c);
};

/// A string as in Python: code points, with bytes that are not UTF-8 kept as lone surrogates.
using Text = std::basic_string<char32_t, TextTraits>;
using TextView = std::basic_string_view<char32_t, TextTraits>;

Text from_utf8(std::string_view bytes, char32_t mark = 0);
/// Also lists the bytes that are marked, if asked.
std::string to_utf8(TextView text, std::vector<TextRange>* verbatim = nullptr);

/// Fails rather than pass the limit on a string's size.
void append(Text& text, TextView more);

/// Where `part` first occurs, or npos. Unlike Text::find it counts toward the limit on work.
size_t search(TextView text, TextView part);

/// Python's str.isspace.
bool is_space(char32_t c);

/// Nothing unless all of `digits` is a decimal number that a double can hold.
std::optional<double> parse_real(const std::string& digits);

}  // namespace packdot::jinja
