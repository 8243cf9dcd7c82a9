#include <algorithm>

#include "devices.h"
#include "packdot/host.h"
#include "packdot/packed_arrays.h"
#include "packdot/quantize.h"

namespace packdot::python {
namespace {

/// The fields of packdot.MatrixType.
using MatrixType =
    std::tuple<std::string_view, int64_t, int64_t, int, std::string_view, std::string_view, float>;

constexpr Types kBytes = {DType::U8};

DType parse_type(std::string_view name) {
  for (const DType type : {DType::F16, DType::BF16, DType::F32, DType::U8}) {
    if (name == name_of(type)) return type;
  }
  throw nb::value_error("the type of scales or zero points must be f16, bf16, f32 or u8");
}

PackedMatrix matrix_like(const MatrixType& type) {
  const auto& [format, rows, cols, group, scale_type, zero_type, multiplier] = type;
  return {.format = parse_format(format),
          .rows = rows,
          .cols = cols,
          .group = group,
          .scale_type = parse_type(scale_type),
          .zero_type = parse_type(zero_type),
          .multiplier = multiplier};
}

MatrixType matrix_type_of(const PackedMatrix& matrix) {
  const PackedMatrix like = without_arrays(matrix);
  return {format_info(like.format).name,
          like.rows,
          like.cols,
          like.group,
          name_of(like.scale_type),
          name_of(like.zero_type),
          like.multiplier};
}

/// Copies the arrays, which the caller is free to change.
PackedMatrix from_arrays(const MatrixType& type, nb::handle data, nb::handle scales,
                         nb::handle zeros) {
  Arrays arrays;
  PackedMatrix matrix = matrix_like(type);
  matrix.data = arrays.span("data", data, kBytes);
  matrix.scales = arrays.span("scales", scales, kBytes);
  matrix.zeros = arrays.span("zeros", zeros, kBytes);
  return unattended([&] {
    validate(matrix);
    return owning_copy(matrix);
  });
}

nb::tuple arrays_of(const PackedMatrix& matrix) {
  const nb::capsule owner = capsule_of(matrix.owner);
  const auto view = [&](std::span<const std::byte> bytes) {
    if (bytes.empty()) return nb::object(nb::none());
    return to_numpy(reinterpret_cast<const uint8_t*>(bytes.data()), {bytes.size()}, owner);
  };
  return nb::make_tuple(view(matrix.data), view(matrix.scales), view(matrix.zeros));
}

/// A view of the array, for as long as `arrays` lives.
PackedMatrix dense_matrix(Arrays& arrays, nb::handle array) {
  const Tensor values = arrays.in("array", array, {.contiguous = true});
  const auto bytes = static_cast<size_t>(values.rows * values.cols * size_of(values.type));
  return {parse_format(name_of(values.type)), values.rows, values.cols, {values.row(0), bytes}};
}

PackedMatrix quantize_array(nb::handle array, std::string_view format, int group, int threads) {
  Arrays arrays;
  const PackedMatrix dense = dense_matrix(arrays, array);
  return unattended([&] { return quantize(dense, parse_format(format), {group, threads}); });
}

nb::object dequantized(const PackedMatrix& matrix) {
  const size_t rows = matrix.rows;
  const size_t cols = matrix.cols;
  // Unlike a vector's, this memory is first touched by the threads that fill it.
  std::shared_ptr<std::byte> memory = allocate_host(rows * cols * sizeof(float));
  auto* const values = reinterpret_cast<float*>(memory.get());
  unattended([&] { dequantize(matrix, {values, rows * cols}); });
  return to_numpy(values, {rows, cols}, capsule_of(std::move(memory)));
}

Resident load(const std::shared_ptr<SharedDevice>& device, const PackedMatrix& matrix) {
  return {device, unattended(device->turns, [&] { return device->device.load(matrix); }), Arrays()};
}

Resident load_experts(const std::shared_ptr<SharedDevice>& device,
                      const std::vector<PackedMatrix>& parts, int count) {
  const auto work = [&] { return device->device.load(parts, {.experts = count}); };
  return {device, unattended(device->turns, work), Arrays()};
}

/// Unless it `holds` the memory, the caller keeps that alive during every use of the result.
Resident adopt(const std::shared_ptr<SharedDevice>& device, const MatrixType& type,
               nb::handle memory, bool holds) {
  Arrays arrays(device->place);
  const Tensor bytes = arrays.in("weights", memory, {kBytes});
  return {device, device->device.adopt(matrix_like(type), bytes),
          holds ? std::move(arrays) : Arrays()};
}

PackedMatrix unload(const Resident& self) {
  return unattended(self.device->turns, [&] { return self.device->device.unload(self.matrix)[0]; });
}

nb::ndarray<nb::array_api, uint8_t> memory_of(const Resident& self) {
  const Tensor memory = self.matrix.memory();
  const Place place = self.device->place;
  return {memory.memory,        {static_cast<size_t>(memory.cols)},
          nb::find(self),       {},
          nb::dtype<uint8_t>(), place.type,
          place.index};
}

}  // namespace

void bind_matrices(nb::module_& module) {
  nb::class_<PackedMatrix>(module, "Packed")
      .def_static("from_arrays", from_arrays, "type"_a, "data"_a, "scales"_a.none(),
                  "zeros"_a.none())
      .def_prop_ro("type", matrix_type_of)
      .def("arrays", arrays_of)
      .def("dequantize", dequantized)
      .def("slice_rows", slice_rows, WithoutGil())
      .def("slice_cols", slice_cols, WithoutGil())
      .def(
          "gather_rows",
          [](const PackedMatrix& self, const std::vector<int64_t>& rows) {
            return gather_rows(self, rows);
          },
          WithoutGil());

  nb::class_<Resident>(module, "Resident").def("unload", unload).def("memory", memory_of);

  module.def("quantize", quantize_array);
  module.def(
      "stack_rows", [](const std::vector<PackedMatrix>& parts) { return stack_rows(parts); },
      WithoutGil());
  module.def("load", load);
  module.def("load_experts", load_experts);
  module.def("adopt", adopt);
  module.def("packed_bytes", [](const MatrixType& type) {
    const PackedSizes sizes = packed_sizes(matrix_like(type));
    return sizes.data + sizes.scales + sizes.zeros;
  });
  module.def("column_step", [](const MatrixType& type) { return column_step(matrix_like(type)); });
  module.def("fitted_format", [](std::string_view format, int64_t cols) {
    return format_info(fitted_format(parse_format(format), cols)).name;
  });
  module.def("is_low_bit",
             [](std::string_view format) { return is_low_bit(parse_format(format)); });
  module.def("check_trained_for", [](nb::handle array, std::string_view format) {
    Arrays arrays;
    check_trained_for(dense_matrix(arrays, array), parse_format(format));
  });
  module.def("formats", [] {
    std::vector<std::string_view> names;
    for (const FormatInfo& info : all_formats()) {
      if (!info.read_only) names.push_back(info.name);
    }
    return names;
  });
}

}  // namespace packdot::python
