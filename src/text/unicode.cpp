#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace packdot {
namespace {

constexpr auto kCompose = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);

int combining_class(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

/// Appends the composition of decomposed characters to `text`, and clears them.
void compose(std::vector<utf8proc_int32_t>& codes, std::string& text) {
  // utf8proc's own reordering is quadratic in the length of a run of marks.
  for (auto run = codes.begin(); run != codes.end();) {
    const auto end = std::find_if_not(run + 1, codes.end(), combining_class);
    if (!std::ranges::is_sorted(run, end, {}, combining_class)) {
      std::ranges::stable_sort(run, end, {}, combining_class);
    }
    run = end;
  }
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), kCompose));
  for (const utf8proc_int32_t code : codes) {
    append_utf8(text, code);
  }
  codes.clear();
}

}  // namespace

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
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), size);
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

std::string to_nfc(std::string_view text) {
  constexpr char32_t kFirstMark = 0x300;
  // A vowel that older versions of utf8proc swallow after a Hangul syllable.
  constexpr char32_t kHangulOYae = 0x11A7;
  std::string result;
  result.reserve(text.size());
  std::vector<utf8proc_int32_t> codes;
  while (!text.empty()) {
    if (codes.empty() && text.size() > 1 && ((text[0] | text[1]) & 0x80) == 0) {
      result += text[0];
      text.remove_prefix(1);
      continue;
    }
    const Utf8Char next = first_char(text);
    if (!codes.empty() && (next.code < kFirstMark || next.code == kHangulOYae)) {
      compose(codes, result);
      continue;
    }
    std::array<utf8proc_int32_t, 8> parts{};
    const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(next.code),
                                               parts.data(), parts.size(), kCompose, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    text.remove_prefix(next.size);
  }
  compose(codes, result);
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
