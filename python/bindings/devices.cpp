#include "devices.h"

#include <bit>
#include <cstdio>

namespace packdot::python {

SharedDevice::SharedDevice(std::string_view name, int threads, uint64_t gpu_memory)
    : asked_for(name), options{threads, gpu_memory}, device(Device::open(name, options)) {
  if (std::sscanf(info.name.c_str(), "cuda:%d", &place.index) == 1) {
    place.type = nb::device::cuda::value;
  }
}

Call::Call(const Queue& queue)
    : Arrays(std::get<0>(queue)->place),
      shared_(*std::get<0>(queue)),
      stream_(std::bit_cast<void*>(std::get<1>(queue))),
      allocate_(std::get<2>(queue)) {
  if (shared_.device.uses_handles()) {
    throw nb::value_error("webgpu runs models, but cannot read arrays: use cpu or cuda");
  }
}

void Call::run(const Op& op) {
  launch([&] { return shared_.device.workspace_bytes(op); },
         [&](const Launch& launch) { shared_.device.run(op, launch); });
}

void bind_devices(nb::module_& module) {
  nb::class_<SharedDevice>(module, "Device")
      .def(nb::init<std::string_view, int, uint64_t>(), WithoutGil())
      .def_prop_ro("name", [](const SharedDevice& self) { return self.info.name; })
      .def_prop_ro("description", [](const SharedDevice& self) { return self.info.description; });

  module.def(
      "list_devices",
      [] {
        std::vector<std::tuple<std::string, std::string, bool>> all;
        for (const auto& [name, description, available] : list_devices()) {
          all.emplace_back(name, description, available);
        }
        return all;
      },
      WithoutGil());
}

}  // namespace packdot::python
