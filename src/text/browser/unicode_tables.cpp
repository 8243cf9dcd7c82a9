#include <cwctype>

#include "text/unicode.h"

extern "C" {
size_t packdot_normalize(const char* text, size_t size, char* out, size_t room);
bool packdot_is_visible(char32_t code);
}

namespace packdot {

std::string to_nfc(std::string_view text) {
  constexpr size_t kMostGrowth = 3;  // as Unicode guarantees for UTF-8
  std::string result(kMostGrowth * text.size(), '\0');
  result.resize(packdot_normalize(text.data(), text.size(), result.data(), result.size()));
  return result;
}

// Emscripten's C library knows Unicode in every locale, and JavaScript would turn ß into SS.
char32_t to_upper(char32_t code) { return std::towupper(static_cast<wint_t>(code)); }

char32_t to_lower(char32_t code) { return std::towlower(static_cast<wint_t>(code)); }

bool is_visible(char32_t code) { return packdot_is_visible(code); }

}  // namespace packdot
