#include "packdot/kv_options.h"

#include "core/check.h"
#include "core/names.h"

namespace packdot {

LayerFormats formats_of(const KvOptions& options, int layer, std::optional<int> kv_head) {
  LayerFormats formats = {layer, options.keys, options.values};
  for (const LayerFormats& each : options.layers) {
    if (each.layer != layer) continue;
    if (each.kv_head == kv_head) return each;
    if (!each.kv_head) formats = each;
  }
  return formats;
}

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
