#include "text/unicode.h"

#include <cstdint>

#include "core/check.h"

namespace packdot {

Utf8Char first_char(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0xC2 || lead > 0xF4) {
    return {.code = lead, .size = 1, .valid = lead < 0x80};
  }
  const size_t size = 2 + (lead >= 0xE0) + (lead >= 0xF0);
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  int low = 0x80 + 0x20 * (lead == 0xE0) + 0x10 * (lead == 0xF0);
  int high = 0xBF - 0x20 * (lead == 0xED) - 0x30 * (lead == 0xF4);
  char32_t code = lead & (0x7F >> size);
  for (size_t i = 1; i < size; ++i, low = 0x80, high = 0xBF) {
    if (i == text.size()) {
      return {.size = i, .unfinished = true};
    }
    const auto byte = static_cast<uint8_t>(text[i]);
    if (byte < low || byte > high) {
      return {.size = i};
    }
    code = code << 6 | (byte & 0x3F);
  }
  return {.code = code, .size = size, .valid = true};
}

void append_utf8(std::string& text, char32_t code) {
  constexpr uint8_t kLeads[] = {0, 0xC0, 0xE0, 0xF0};
  const int trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  text += static_cast<char>(kLeads[trailing] | code >> 6 * trailing);
  for (int i = trailing - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
}

size_t valid_prefix(std::string_view text) {
  size_t size = 0;
  while (size < text.size()) {
    const Utf8Char next = first_char(text.substr(size));
    if (!next.valid) {
      break;
    }
    size += next.size;
  }
  return size;
}

bool is_utf8(std::string_view text) { return valid_prefix(text) == text.size(); }

void check_utf8(std::string_view text, std::string_view subject, size_t offset) {
  const size_t valid = valid_prefix(text);
  if (valid == text.size()) return;
  fail("{} is not valid UTF-8: see byte {} (0x{:02X})", subject, offset + valid,
       static_cast<uint8_t>(text[valid]));
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const Utf8Char next = first_char(text);
    const bool control = next.code < 0x20 || (next.code >= 0x7F && next.code < 0xA0);
    const bool plain = next.valid && !control;
    if (plain) {
      result += text.substr(0, next.size);
    } else if (text[0] == '\n') {
      result += "\\n";
    } else {
      result += fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    }
    text.remove_prefix(plain ? next.size : 1);
  }
  return result;
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

}  // namespace packdot
