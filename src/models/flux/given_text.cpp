#include "models/flux/given_text.h"

#include <algorithm>

#include "core/digest.h"
#include "models/flux/checks.h"

namespace packdot::flux {

Text given_text(std::vector<float> context, int64_t tokens) {
  check_values("the context", context, std::ssize(context));
  Text text = {.tokens = static_cast<int>(std::min<int64_t>(tokens, INT32_MAX)),
               .key = "context " + Digest().add(std::as_bytes(std::span(context))).text()};
  text.context = [values = std::move(context)] { return values; };
  check_text(text);
  return text;
}

}  // namespace packdot::flux
