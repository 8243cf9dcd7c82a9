// The KV cache and its options.
#include <bit>

#include "devices.h"
#include "packdot/kv_cache.h"
#include "packdot/kv_policy.h"

namespace packdot::python {
namespace {

struct SharedCache {
  std::shared_ptr<SharedDevice> device;
  KvCache cache;

  template <class Work>
  auto use(Work work) {
    return unattended(device->turns, work);
  }
};

/// A layer, perhaps one of its KV heads, and the formats of their keys and values.
using FormatsEntry = std::tuple<int, std::optional<int>, std::string, std::string>;

KvOptions kv_options(std::string_view preset, std::optional<std::string_view> keys,
                     std::optional<std::string_view> values, std::optional<int> window,
                     std::optional<int> sink, const std::vector<int>& exact_layers, int shortlist,
                     int sparse, bool fp4_index, const std::vector<FormatsEntry>& formats) {
  KvOptions options = open_kv_options(preset);
  if (!options.layers.empty() && (keys || values))
    throw std::invalid_argument("keys and values do not go with a policy, which has the formats");
  for (const auto& [layer, head, own_keys, own_values] : formats)
    options.layers.push_back(
        {layer, parse_page_format(own_keys), parse_page_format(own_values), head});
  if (keys) options.keys = parse_page_format(*keys);
  if (values) options.values = parse_page_format(*values);
  options.window = window.value_or(options.window);
  options.sink = sink.value_or(options.sink);
  for (const int layer : exact_layers) options.layers.push_back({layer});
  options.shortlist.pages = shortlist;
  options.sparse = sparse;
  options.fp4_index = fp4_index;
  return options;
}

auto resolved(const KvOptions& options) {
  std::vector<FormatsEntry> formats;
  for (const auto& [layer, keys, values, head] : options.layers)
    formats.emplace_back(layer, head, name_of(keys), name_of(values));
  return std::tuple(name_of(options.keys), name_of(options.values), options.window, options.sink,
                    formats);
}

SharedCache new_cache(const std::shared_ptr<SharedDevice>& device, int layers, int heads,
                      int kv_heads, int head_size, int context, int sequences, int batch_tokens,
                      const KvOptions& options) {
  const KvCacheShape shape = {layers, heads, kv_heads, head_size, context, sequences, batch_tokens};
  return {device,
          unattended(device->turns, [&] { return KvCache(device->device, shape, options); })};
}

void attend(SharedCache& self, const Queue& queue, int layer, nb::handle q, nb::handle k,
            nb::handle v, nb::handle y, float scale, nb::handle sinks, nb::handle mask) {
  Call call(queue);
  const KvLayerPass pass = {layer,
                            call.in("q", q, kHeads),
                            call.in("k", k, kHeads),
                            call.in("v", v, kHeads),
                            call.out("out", y, kHeads),
                            scale,
                            call.in("sinks", sinks, {{DType::F32}}),
                            call.in("mask", mask, {{DType::I32}})};
  call.launch([&] { return self.cache.workspace_bytes(pass); },
              [&](const Launch& launch) { self.cache.attend(pass, launch); });
}

std::vector<int64_t> lengths_of(SharedCache& self) {
  return self.use([&] {
    std::vector<int64_t> lengths(self.cache.shape().sequences);
    for (int s = 0; s < std::ssize(lengths); ++s) lengths[s] = self.cache.length(s);
    return lengths;
  });
}

/// For the calls that take a number for each sequence, and a stream.
template <void (KvCache::*kCall)(std::span<const int32_t>, void*)>
void for_sequences(SharedCache& self, const std::vector<int32_t>& numbers, uintptr_t stream) {
  self.use([&] { (self.cache.*kCall)(numbers, std::bit_cast<void*>(stream)); });
}

}  // namespace

void bind_caches(nb::module_& module) {
  nb::class_<KvOptions>(module, "KvOptions")
      .def(nb::new_(&kv_options), "preset"_a, "keys"_a.none(), "values"_a.none(), "window"_a.none(),
           "sink"_a.none(), "exact_layers"_a, "shortlist"_a, "sparse"_a, "fp4_index"_a, "formats"_a)
      .def("resolved", resolved);

  nb::class_<SharedCache>(module, "KvCache")
      .def(nb::new_(&new_cache))
      .def("advance", for_sequences<&KvCache::advance>)
      .def("reorder", for_sequences<&KvCache::reorder>)
      .def("attend", attend, "queue"_a, "layer"_a, "q"_a, "k"_a, "v"_a, "y"_a, "scale"_a,
           "sinks"_a.none(), "mask"_a.none())
      .def("lengths", lengths_of)
      .def("nbytes",
           [](SharedCache& self) { return self.use([&] { return self.cache.bytes_in_use(); }); })
      .def("truncate", [](SharedCache& self, int sequence, int64_t length) {
        self.use([&] { self.cache.truncate(sequence, length); });
      });
}

}  // namespace packdot::python
