// The part of text/unicode.h that needs tables.
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "text/unicode.h"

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

char32_t to_upper(char32_t code) { return utf8proc_toupper(static_cast<utf8proc_int32_t>(code)); }

char32_t to_lower(char32_t code) { return utf8proc_tolower(static_cast<utf8proc_int32_t>(code)); }

bool is_visible(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
}

}  // namespace packdot
