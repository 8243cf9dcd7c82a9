#include "text/jinja/text.h"

#include <algorithm>
#include <cmath>
#include <locale>
#include <sstream>

#include "core/check.h"
#include "text/jinja/budget.h"
#include "text/unicode.h"

namespace packdot::jinja {
namespace {

constexpr char32_t kRawBytes = 0xDC00;

void check_size(size_t size) {
  check(size <= kMaxTextSize, "a text is longer than the limit of {} characters", kMaxTextSize);
}

}  // namespace

int TextTraits::compare(const char32_t* a, const char32_t* b, size_t size) {
  const size_t same = std::mismatch(a, a + size, b, eq).first - a;
  if (same == size) {
    return 0;
  }
  return lt(a[same], b[same]) ? -1 : 1;
}

const char32_t* TextTraits::find(const char32_t* text, size_t size, char32_t c) {
  const char32_t* found = std::find_if(text, text + size, [c](char32_t x) { return eq(x, c); });
  return found == text + size ? nullptr : found;
}

Text from_utf8(std::string_view bytes, char32_t mark) {
  Text text;
  while (!bytes.empty()) {
    const Utf8Char next = first_char(bytes);
    text += (next.valid ? next.code : kRawBytes + static_cast<unsigned char>(bytes[0])) | mark;
    bytes.remove_prefix(next.valid ? next.size : 1);
    check_size(text.size());
  }
  return text;
}

std::string to_utf8(TextView text, std::vector<TextRange>* verbatim) {
  std::string bytes;
  for (const char32_t c : text) {
    const size_t begin = bytes.size();
    if (code_of(c) - kRawBytes < 0x100) {
      bytes += static_cast<char>(c & 0xFF);
    } else {
      append_utf8(bytes, code_of(c));
    }
    if (verbatim != nullptr && (c & kVerbatim) != 0) {
      if (verbatim->empty() || verbatim->back().end != begin) {
        verbatim->push_back({.begin = begin});
      }
      verbatim->back().end = bytes.size();
    }
  }
  return bytes;
}

void append(Text& text, TextView more) {
  check_size(text.size() + more.size());
  spend(more.size());
  text.append(more);
}

size_t search(TextView text, TextView part) {
  for (size_t at = 0; at + part.size() <= text.size(); ++at) {
    const auto differs = std::ranges::mismatch(part, text.substr(at), TextTraits::eq).in1;
    spend(2 + (differs - part.begin()));
    if (differs == part.end()) {
      return at;
    }
  }
  return Text::npos;
}

bool is_space(char32_t c) {
  c = code_of(c);
  return (c >= 0x09 && c <= 0x0D) || (c >= 0x1C && c <= 0x20) || c == 0x85 || c == 0xA0 ||
         c == 0x1680 || (c >= 0x2000 && c <= 0x200A) || c == 0x2028 || c == 0x2029 || c == 0x202F ||
         c == 0x205F || c == 0x3000;
}

/// Apple's and Emscripten's from_chars read only integers, and their streams also hexadecimals.
std::optional<double> parse_real(const std::string& digits) {
  std::istringstream stream(digits);
  stream.imbue(std::locale::classic());
  double value = 0;
  const bool read =
      digits.find_first_not_of("0123456789+-.eE") == digits.npos && stream >> value && stream.eof();
  return read ? std::optional(value) : std::nullopt;
}

}  // namespace packdot::jinja
