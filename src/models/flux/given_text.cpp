#include <algorithm>

#include "models/flux/checks.h"
#include "models/flux/fingerprint.h"
#include "packdot/denoiser.h"

namespace packdot {

Text text_of_context(std::vector<float> context, int64_t tokens) {
  flux::check_values("the context", context, std::ssize(context));
  Text text = {.tokens = static_cast<int>(std::min<int64_t>(tokens, INT32_MAX)),
               .key = "context " + flux::fingerprint_of(std::as_bytes(std::span(context)), true)};
  text.context = [values = std::move(context)] { return values; };
  flux::check_text(text);
  return text;
}

}  // namespace packdot
