#include "text/pattern.h"

#include <cstdint>
#include <string>
#include <vector>

#include "text/unicode.h"

extern "C" void packdot_mark_matches(const char* source, const char* text, size_t size,
                                     uint8_t* bounds);

namespace packdot {

struct Pattern::State {
  std::string source;
};

Pattern::Pattern(std::string_view expression)
    // JavaScript's \s takes U+FEFF and lacks U+0085.
    : state_(std::make_shared<const State>(replace_all(
          replace_all(expression, R"(\s)", R"(\p{White_Space})"), R"(\S)", R"(\P{White_Space})"))) {
}

bool Pattern::matches(std::string_view text) const {
  std::vector<uint8_t> bounds(text.size() + 1);
  packdot_mark_matches(state_->source.c_str(), text.data(), text.size(), bounds.data());
  return bounds[0] != 0;
}

void Pattern::split(std::string_view text,
                    const std::function<void(std::string_view)>& piece) const {
  std::vector<uint8_t> bounds(text.size() + 1);
  packdot_mark_matches(state_->source.c_str(), text.data(), text.size(), bounds.data());
  bounds.back() = 1;
  for (size_t begin = 0, end = 1; end <= text.size(); ++end) {
    if (bounds[end] == 0) continue;
    piece(text.substr(begin, end - begin));
    begin = end;
  }
}

}  // namespace packdot
