// Text that comes from users and files, and may be anything.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "packdot/export.h"

namespace packdot {

PACKDOT_API bool is_utf8(std::string_view text);
/// Refuses other text, naming `subject` and the first bad byte. `offset` is that of `text` in it.
PACKDOT_API void check_utf8(std::string_view text, std::string_view subject, size_t offset = 0);

/// One line that is safe to show: control characters and invalid UTF-8 become escapes like \x1b.
/// The library's messages may quote a file, so pass them through this on their way to a terminal.
PACKDOT_API std::string printable(std::string_view text);

/// Without the byte-order mark of UTF-8.
constexpr std::string_view without_mark(std::string_view text) {
  return text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

}  // namespace packdot
