#include "text/grammar/source.h"

#include <algorithm>

#include "core/check.h"
#include "packdot/utf8.h"

namespace packdot {

void check_source(std::string_view text, std::string_view subject, bool has_strings) {
  check(text.size() <= kMostGrammarBytes, "{} has more than {} KiB", subject,
        kMostGrammarBytes >> 10);
  check_utf8(text, subject);
  constexpr int kMostNesting = 64;
  int depth = 0;
  char closer = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') {
      ++i;
    } else if (closer != 0) {
      if (c == closer) closer = 0;
    } else if (c == '[' || (has_strings && (c == '"' || c == '#'))) {
      closer = c == '[' ? ']' : c == '#' ? '\n' : c;
    } else if (c == '(' || c == ')') {
      depth = std::max(depth + (c == '(' ? 1 : -1), 0);
      check(depth <= kMostNesting, "{} nests deeper than {} levels", subject, kMostNesting);
    }
  }
}

}  // namespace packdot
