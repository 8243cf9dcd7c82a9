#include "packdot/kv_options.h"

#include "core/check.h"
#include "core/names.h"

namespace packdot {

KvOptions kv_preset(std::string_view name) {
  if (lower_case(name) == "compact") {
    return {.keys = parse_page_format("affine4:g64:per-channel"),
            .values = parse_page_format("affine4:g64"),
            .window = 128,
            .sink = 64};
  }
  PageFormat format;
  try {
    format = parse_page_format(name);
  } catch (const Error& error) {
    fail("the KV cache preset '{}' is neither compact nor a page format: {}", name, error.what());
  }
  check(holds_values(format), "{} is no KV cache preset, since it holds only keys", name);
  return {.keys = format, .values = format};
}

}  // namespace packdot
