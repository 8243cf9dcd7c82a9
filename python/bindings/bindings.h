// packdot._core. The package's Python modules give it defaults, shapes and documentation.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace packdot::python {

namespace nb = nanobind;
using namespace nb::literals;

/// Each is defined in the file of its name.
void bind_devices(nb::module_& module);
void bind_matrices(nb::module_& module);
void bind_adapters(nb::module_& module);
void bind_checkpoints(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_caches(nb::module_& module);
void bind_pages(nb::module_& module);
void bind_language(nb::module_& module);
void bind_requests(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_pictures(nb::module_& module);
void bind_images(nb::module_& module);

}  // namespace packdot::python
