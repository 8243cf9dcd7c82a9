#include "text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <cstdint>
#include <string>

#include "core/check.h"
#include "text/unicode.h"

namespace packdot {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

}  // namespace

struct Pattern::State {
  Owned<pcre2_code> code;
  Owned<pcre2_match_context> context;
};

Pattern::Pattern(std::string_view expression) {
  // PCRE2's \s also takes U+180E, which Unicode no longer counts as white space.
  const std::string source =
      replace_all(replace_all(expression, R"(\s)", R"(\p{WSpace})"), R"(\S)", R"(\P{WSpace})");
  int error = 0;
  size_t offset = 0;
  State state{
      {pcre2_compile(units(source), source.size(), PCRE2_UTF | PCRE2_UCP, &error, &offset, nullptr),
       pcre2_code_free},
      {pcre2_match_context_create(nullptr), pcre2_match_context_free}};
  check(state.code && state.context, "cannot compile the pattern {}: PCRE2 error {}", expression,
        error);
  // Where there is no JIT this fails, and the interpreter gives the same pieces.
  pcre2_jit_compile(state.code.get(), PCRE2_JIT_COMPLETE);
  // A long run of spaces is backtracked over once, which the default limit would forbid.
  pcre2_set_match_limit(state.context.get(), UINT32_MAX);
  state_ = std::make_shared<const State>(std::move(state));
}

bool Pattern::matches(std::string_view text) const {
  if (text.empty()) return false;
  const Owned<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  return pcre2_match(state_->code.get(), units(text), text.size(), 0, PCRE2_NO_UTF_CHECK,
                     match.get(), state_->context.get()) >= 0 &&
         pcre2_get_ovector_pointer(match.get())[0] == 0;
}

void Pattern::split(std::string_view text,
                    const std::function<void(std::string_view)>& piece) const {
  const Owned<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  while (!text.empty()) {
    const int status = pcre2_match(state_->code.get(), units(text), text.size(), 0,
                                   PCRE2_NO_UTF_CHECK, match.get(), state_->context.get());
    if (status == PCRE2_ERROR_NOMATCH) {
      piece(text);
      return;
    }
    check(status >= 0, "cannot split the text: PCRE2 error {}", status);
    const size_t* bounds = pcre2_get_ovector_pointer(match.get());
    if (bounds[0] > 0) {
      piece(text.substr(0, bounds[0]));
    }
    piece(text.substr(bounds[0], bounds[1] - bounds[0]));
    text.remove_prefix(bounds[1]);
  }
}

}  // namespace packdot
