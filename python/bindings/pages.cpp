// Single pages on the host.
#include <nanobind/stl/map.h>

#include "devices.h"
#include "packdot/kv_attention.h"

namespace packdot::python {
namespace {

struct SharedPageAttention {
  std::shared_ptr<SharedDevice> device;
  PageAttention attention;
  KvTrace trace;
};

using Pages = std::vector<KvPage>;
using OptionalBasis = std::optional<SharedBasis>;

PageHeader header_of(std::string_view format, int tokens, int head_size, bool keys) {
  return {{parse_page_format(format), tokens, head_size}, keys ? PageKind::Key : PageKind::Value};
}

KvPage encode_page(nb::handle array, std::string_view format, int tokens, int head_size, bool keys,
                   const OptionalBasis& basis) {
  Arrays arrays;
  const auto values = arrays.span<float>("array", array, {DType::F32});
  return unattended([&] {
    return KvPage::encode(header_of(format, tokens, head_size, keys), values,
                          {.basis = basis.value_or(SharedBasis())});
  });
}

KvPage page_from_bytes(const nb::bytes& data, std::string_view format, int tokens, int head_size,
                       bool keys, const OptionalBasis& basis) {
  return KvPage::from_bytes(header_of(format, tokens, head_size, keys),
                            std::as_bytes(std::span(data.c_str(), data.size())),
                            basis.value_or(SharedBasis()));
}

/// Calls `work` with the rows of a float32 array.
nb::object with_rows(SharedPageAttention& self, std::string_view name, nb::handle array,
                     int64_t rows, auto work) {
  Arrays arrays;
  const QueryRows given = {arrays.span<float>(name, array, {DType::F32}), rows};
  return to_numpy(unattended(self.device->turns, [&] { return work(given); }));
}

nb::dict fields_of(const KvTrace& trace) {
  nb::dict fields;
  for (const auto& [name, count] : {std::pair("payload_bytes_read", trace.payload_bytes_read),
                                    {"metadata_bytes_read", trace.metadata_bytes_read},
                                    {"host_to_device_bytes", trace.host_to_device_bytes},
                                    {"max_temporary_bytes", trace.max_temporary_bytes},
                                    {"cache_hits", trace.cache_hits},
                                    {"cache_misses", trace.cache_misses},
                                    {"cache_evictions", trace.cache_evictions},
                                    {"cache_evicted_bytes", trace.cache_evicted_bytes},
                                    {"max_resident_bytes", trace.max_resident_bytes}})
    fields[name] = count;
  fields["stages"] = nb::dict();
  for (const auto& [name, stage] : {std::pair("prepare", trace.prepare),
                                    {"score", trace.score},
                                    {"softmax", trace.softmax},
                                    {"mix", trace.mix}})
    fields["stages"][name] =
        std::tuple(stage.batches, stage.pages, stage.largest_batch, stage.milliseconds);
  fields["steps"] = trace.steps;
  fields["kernels"] = trace.kernels;
  return fields;
}

void bind_basis(nb::module_& module) {
  nb::class_<SharedBasis>(module, "SharedBasis")
      .def_static("fit",
                  [](nb::handle array, std::string_view format, int tokens, int head_size) {
                    Arrays arrays;
                    const auto keys = arrays.span<float>("keys", array, {DType::F32});
                    const PageShape shape = {parse_page_format(format), tokens, head_size};
                    return unattended([&] { return SharedBasis::fit(shape, keys); });
                  })
      .def_static(
          "from_array",
          [](nb::handle array, const std::vector<int64_t>& shape) {
            Arrays arrays;
            return SharedBasis::from_array({shape, arrays.span("basis", array, {DType::F16})});
          })
      .def("array", [](const SharedBasis& self) {
        const auto [shape, bytes] = self.array();
        return std::pair(shape, nb::bytes(bytes.data(), bytes.size()));
      });
}

}  // namespace

void bind_pages(nb::module_& module) {
  bind_basis(module);
  nb::class_<KvPage>(module, "KvPage")
      .def_static("encode", encode_page, "array"_a, "format"_a, "tokens"_a, "size"_a, "keys"_a,
                  "basis"_a.none())
      .def_static("from_bytes", page_from_bytes, "data"_a, "format"_a, "tokens"_a, "size"_a,
                  "keys"_a, "basis"_a.none())
      .def_prop_ro("basis",
                   [](const KvPage& self) {
                     return self.shared_basis() ? OptionalBasis(self.shared_basis()) : std::nullopt;
                   })
      .def_prop_ro("format", [](const KvPage& self) { return name_of(self.header().shape.format); })
      .def_prop_ro("tokens", &KvPage::tokens)
      .def_prop_ro("head_size", &KvPage::head_size)
      .def("decode", [](const KvPage& self) { return to_numpy(self.decode()); })
      .def("bytes",
           [](const KvPage& self) { return nb::bytes(self.bytes().data(), self.bytes().size()); });

  using Self = SharedPageAttention;
  nb::class_<Self>(module, "PageAttention")
      .def(nb::new_([](const std::shared_ptr<SharedDevice>& device, std::optional<int64_t> budget,
                       bool timed) {
             return Self{
                 device,
                 unattended(device->turns, [&] { return PageAttention(device->device, {budget}); }),
                 {.timed = timed}};
           }),
           "device"_a, "budget"_a.none(), "timed"_a)
      .def("take_trace",
           [](Self& self) {
             return fields_of(unattended(self.device->turns, [&] {
               return std::exchange(self.trace, {.timed = self.trace.timed});
             }));
           })
      .def("score",
           [](Self& self, nb::handle q, int64_t rows, const Pages& keys) {
             return with_rows(self, "q", q, rows, [&](QueryRows given) {
               return self.attention.score(given, keys, &self.trace);
             });
           })
      .def("mix",
           [](Self& self, nb::handle weights, int64_t rows, const Pages& values) {
             return with_rows(self, "weights", weights, rows, [&](QueryRows given) {
               return self.attention.mix(given, values, {}, &self.trace);
             });
           })
      .def("attend", [](Self& self, nb::handle q, int64_t rows, Pages keys, Pages values) {
        const HeadPages head = {std::move(keys), std::move(values)};
        return with_rows(self, "q", q, rows, [&](QueryRows given) {
          return self.attention.attend_streaming(given, head, &self.trace);
        });
      });
}

}  // namespace packdot::python
