// The KV cache, and single pages on the host.
#include <bit>

#include "devices.h"
#include "packdot/kv_attention.h"
#include "packdot/kv_cache.h"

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

struct SharedPageAttention {
  std::shared_ptr<SharedDevice> device;
  PageAttention attention;
};

using Pages = std::vector<KvPage>;

KvOptions kv_options(std::string_view preset, std::optional<std::string_view> keys,
                     std::optional<std::string_view> values, std::optional<int> window,
                     std::optional<int> sink, const std::vector<int>& exact_layers, int shortlist,
                     int sparse, bool fp4_index) {
  KvOptions options = kv_preset(preset);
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

SharedCache new_cache(const std::shared_ptr<SharedDevice>& device, int layers, int heads,
                      int kv_heads, int head_size, int context, int sequences, int batch_tokens,
                      const KvOptions& options) {
  const KvCacheShape shape = {layers, heads, kv_heads, head_size, context, sequences, batch_tokens};
  return {device,
          unattended(device->turns, [&] { return KvCache(device->device, shape, options); })};
}

void attend(SharedCache& self, const Queue& queue, int layer, nb::handle q, nb::handle k,
            nb::handle v, nb::handle y, float scale) {
  Call call(queue);
  const KvLayerPass pass = {layer,
                            call.in("q", q, kHeads),
                            call.in("k", k, kHeads),
                            call.in("v", v, kHeads),
                            call.out("out", y, kHeads),
                            scale};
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

PageHeader header_of(std::string_view format, int tokens, int head_size, bool keys) {
  return {{parse_page_format(format), tokens, head_size}, keys ? PageKind::Key : PageKind::Value};
}

KvPage encode_page(nb::handle array, std::string_view format, int tokens, int head_size,
                   bool keys) {
  Arrays arrays;
  const auto values = arrays.span<float>("array", array, {DType::F32});
  return unattended(
      [&] { return KvPage::encode(header_of(format, tokens, head_size, keys), values); });
}

KvPage page_from_bytes(const nb::bytes& data, std::string_view format, int tokens, int head_size,
                       bool keys) {
  return KvPage::from_bytes(header_of(format, tokens, head_size, keys),
                            std::as_bytes(std::span(data.c_str(), data.size())));
}

/// Calls `work` with the rows of a float32 array.
nb::object with_rows(SharedPageAttention& self, std::string_view name, nb::handle array,
                     int64_t rows, auto work) {
  Arrays arrays;
  const QueryRows given = {arrays.span<float>(name, array, {DType::F32}), rows};
  return to_numpy(unattended(self.device->turns, [&] { return work(given); }));
}

void bind_pages(nb::module_& module) {
  nb::class_<KvPage>(module, "KvPage")
      .def_static("encode", encode_page)
      .def_static("from_bytes", page_from_bytes)
      .def_prop_ro("format", [](const KvPage& self) { return name_of(self.header().shape.format); })
      .def_prop_ro("tokens", &KvPage::tokens)
      .def_prop_ro("head_size", &KvPage::head_size)
      .def("decode", [](const KvPage& self) { return to_numpy(self.decode()); })
      .def("bytes",
           [](const KvPage& self) { return nb::bytes(self.bytes().data(), self.bytes().size()); });

  using Self = SharedPageAttention;
  nb::class_<Self>(module, "PageAttention")
      .def(nb::new_([](const std::shared_ptr<SharedDevice>& device, std::optional<int64_t> budget) {
             return Self{device, unattended(device->turns, [&] {
                           return PageAttention(device->device, {budget});
                         })};
           }),
           "device"_a, "budget"_a.none())
      .def("score",
           [](Self& self, nb::handle q, int64_t rows, const Pages& keys) {
             return with_rows(self, "q", q, rows,
                              [&](QueryRows given) { return self.attention.score(given, keys); });
           })
      .def("mix",
           [](Self& self, nb::handle weights, int64_t rows, const Pages& values) {
             return with_rows(self, "weights", weights, rows,
                              [&](QueryRows given) { return self.attention.mix(given, values); });
           })
      .def("attend", [](Self& self, nb::handle q, int64_t rows, Pages keys, Pages values) {
        const HeadPages head = {std::move(keys), std::move(values)};
        return with_rows(self, "q", q, rows, [&](QueryRows given) {
          return self.attention.attend_streaming(given, head);
        });
      });
}

}  // namespace

void bind_caches(nb::module_& module) {
  nb::class_<KvOptions>(module, "KvOptions")
      .def(nb::new_(&kv_options), "preset"_a, "keys"_a.none(), "values"_a.none(), "window"_a.none(),
           "sink"_a.none(), "exact_layers"_a, "shortlist"_a, "sparse"_a, "fp4_index"_a);

  nb::class_<SharedCache>(module, "KvCache")
      .def(nb::new_(&new_cache))
      .def("advance", for_sequences<&KvCache::advance>)
      .def("reorder", for_sequences<&KvCache::reorder>)
      .def("attend", attend)
      .def("lengths", lengths_of)
      .def("nbytes",
           [](SharedCache& self) { return self.use([&] { return self.cache.bytes_in_use(); }); })
      .def("truncate", [](SharedCache& self, int sequence, int64_t length) {
        self.use([&] { self.cache.truncate(sequence, length); });
      });

  bind_pages(module);
}

}  // namespace packdot::python
