#include "downloads.h"
#include "packdot/open_model.h"
#include "threads.h"

namespace packdot::python {

void bind_adapters(nb::module_& module) {
  nb::class_<Adapter>(module, "Adapter")
      .def_static(
          "open",
          [](const std::filesystem::path& name, float scale, const Checkpoint& base) {
            return open_adapter({name, scale}, base, downloads());
          },
          WithoutGil())
      .def_rw("name", &Adapter::name);
  module.def("with_adapters", [](Checkpoint model, const std::vector<Adapter>& adapters) {
    model.adapters.insert(model.adapters.end(), adapters.begin(), adapters.end());
    return model;
  });
  module.def("merge_adapters", [](const Checkpoint& model) { return merge_adapters(model); });
}

}  // namespace packdot::python
