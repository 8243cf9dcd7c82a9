#include "text/jinja/lexer.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "core/check.h"
#include "text/jinja/text.h"
#include "text/unicode.h"

namespace packdot::jinja {
namespace {

constexpr size_t kNone = std::string_view::npos;

constexpr std::array<std::string_view, 6> kLongSymbols = {"==", "!=", "<=", ">=", "//", "**"};
constexpr std::string_view kShortSymbols = "+-*/%~()[]{}<>=.,:|";
constexpr std::string_view kDigits = "0123456789";

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_name_char(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || is_digit(c);
}

/// The size of `text` without the white space at its end.
size_t size_without_space(std::string_view text) {
  size_t size = 0;
  for (size_t at = 0; at < text.size();) {
    const Utf8Char next = first_char(text.substr(at));
    at += next.size;
    size = next.valid && is_space(next.code) ? size : at;
  }
  return size;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Lexeme> run() {
    while (!rest_.empty()) {
      size_t open = rest_.find('{');
      while (open != kNone && peek(open + 1) != '{' && peek(open + 1) != '%' &&
             peek(open + 1) != '#') {
        open = rest_.find('{', open + 1);
      }
      if (open == kNone) {
        add(Lexeme::Type::Data, take(rest_.size()));
      } else {
        data_before_tag(open);
        tag();
      }
    }
    add(Lexeme::Type::End, "");
    return std::move(lexemes_);
  }

 private:
  char peek(size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void add(Lexeme::Type type, std::string_view text) {
    lexemes_.push_back({type, std::string(text), line_});
  }

  void skip_space() {
    while (!rest_.empty() && first_char(rest_).valid && is_space(first_char(rest_).code)) {
      take(first_char(rest_).size);
    }
  }

  void data_before_tag(size_t size) {
    const char kind = peek(size + 1);
    const char sign = peek(size + 2);
    const bool starts_line = rest_.data() == source_.data() || rest_.data()[-1] == '\n';
    std::string_view data = take(size);
    if (sign == '-') {
      data = data.substr(0, size_without_space(data));
    } else if (sign != '+' && kind != '{') {
      const size_t line = data.rfind('\n') + 1;
      if ((line > 0 || starts_line) && size_without_space(data) <= line) {
        data = data.substr(0, line);
      }
    }
    if (!data.empty()) {
      add(Lexeme::Type::Data, data);
    }
  }

  void tag() {
    const std::string_view open = take(2);
    take(peek() == '-' || peek() == '+' ? 1 : 0);
    if (open == "{#") {
      const size_t end = rest_.find("#}");
      check(end != kNone, "line {}: a comment is not closed", line_);
      take(end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? end - 1 : end);
      close("#}");
      return;
    }
    const std::string_view end = open == "{{" ? "}}" : "%}";
    add(Lexeme::Type::Symbol, open);
    int braces = 0;
    for (skip_space(); braces > 0 || !close(end); skip_space()) {
      check(!rest_.empty(), "line {}: '{}' is missing", line_, end);
      braces += (peek() == '{') - (peek() == '}');
      lexeme();
    }
    add(Lexeme::Type::Symbol, end);
  }

  /// Takes the end of a tag, if that comes next, and the white space that goes with it.
  bool close(std::string_view end) {
    const char sign = peek();
    const size_t offset = sign == '-' || sign == '+' ? 1 : 0;
    if (!rest_.substr(offset).starts_with(end)) {
      return false;
    }
    take(offset + end.size());
    if (sign == '-') {
      skip_space();
    } else if (sign != '+' && end != "}}" && peek() == '\n') {
      take(1);
    }
    return true;
  }

  void lexeme() {
    if (peek() == '"' || peek() == '\'') {
      string();
    } else if (is_digit(peek())) {
      number();
    } else if (is_name_char(peek())) {
      add(Lexeme::Type::Name, take(std::ranges::find_if_not(rest_, is_name_char) - rest_.begin()));
    } else if (std::ranges::count(kLongSymbols, rest_.substr(0, 2)) > 0) {
      add(Lexeme::Type::Symbol, take(2));
    } else {
      check(kShortSymbols.find(peek()) != kNone, "line {}: unexpected '{}'", line_,
            rest_.substr(0, first_char(rest_).size));
      add(Lexeme::Type::Symbol, take(1));
    }
  }

  void number() {
    const auto digits_from = [&](size_t at) {
      return std::min(rest_.find_first_not_of(kDigits, at), rest_.size());
    };
    size_t size = digits_from(0);
    // In "rows.0.1" both numbers are indices.
    if (rest_.data()[-1] != '.' && peek(size) == '.' && is_digit(peek(size + 1))) {
      size = digits_from(size + 1);
    }
    const size_t exponent = size + 1 + (peek(size + 1) == '-' || peek(size + 1) == '+');
    if ((peek(size) == 'e' || peek(size) == 'E') && is_digit(peek(exponent))) {
      size = digits_from(exponent);
    }
    add(Lexeme::Type::Number, take(size));
  }

  void string() {
    const int line = line_;
    const char quote = take(1)[0];
    std::string text;
    while (peek() != quote) {
      check(rest_.size() > 1, "line {}: a string is not closed", line);
      if (const char c = take(1)[0]; c == '\\') {
        escape(text);
      } else {
        text += c;
      }
    }
    take(1);
    add(Lexeme::Type::String, text);
  }

  void escape(std::string& text) {
    const char c = take(1)[0];
    if (const size_t i = std::string_view("abfnrtv\\'\"").find(c); i != kNone) {
      text += "\a\b\f\n\r\t\v\\'\""[i];
    } else if (const size_t j = std::string_view("xuU").find(c); j != kNone) {
      const std::string_view digits = take(size_t{2} << j);
      const char* end = digits.data() + digits.size();
      uint32_t code = 0;
      check(std::from_chars(digits.data(), end, code, 16).ptr == end && code <= 0x10FFFF,
            "line {}: '\\{}{}' is not a character", line_, c, digits);
      append_utf8(text, code);
    } else if (c != '\n') {
      check(!is_digit(c) && c != 'N', "line {}: the escape '\\{}' is not supported", line_, c);
      text += {'\\', c};
    }
  }

  std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) {
  std::string text = replace_all(replace_all(source, "\r\n", "\n"), "\r", "\n");
  if (text.ends_with('\n')) {
    text.pop_back();
  }
  return Lexer(text).run();
}

}  // namespace packdot::jinja
