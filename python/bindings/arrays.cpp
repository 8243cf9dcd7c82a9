#include "arrays.h"

#include <fmt/ranges.h>

#include <optional>
#include <string>

namespace packdot::python {
namespace {

template <class... Args>
[[noreturn]] void refuse(nb::builtin_exception (*kind)(const char*),
                         fmt::format_string<Args...> format, Args&&... args) {
  throw kind(fmt::format(format, std::forward<Args>(args)...).c_str());
}

/// A torch.Tensor's own __dlpack__ is slow, looks at streams, and refuses one with a gradient.
nb::object exported(std::string_view name, nb::handle array) {
  static nb::handle tensor_type;
  static nb::handle to_dlpack;
  if (!to_dlpack) {
    const nb::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch.utils.dlpack");
    if (!torch || !nb::hasattr(torch, "to_dlpack")) return nb::borrow(array);
    tensor_type = nb::object(torch.attr("torch").attr("Tensor")).release();
    to_dlpack = nb::object(torch.attr("to_dlpack")).release();
  }
  if (!nb::isinstance(array, tensor_type)) return nb::borrow(array);
  if (nb::cast<bool>(array.attr("is_neg")())) {
    refuse(nb::value_error, "{} is negated only by a flag, which resolve_neg() applies", name);
  }
  try {
    return to_dlpack(array);
  } catch (const nb::python_error& error) {
    refuse(nb::value_error, "{} cannot be shared: {}", name, nb::str(error.value()).c_str());
  }
}

std::optional<DType> type_of(nb::dlpack::dtype type) {
  using enum nb::dlpack::dtype_code;
  const auto code = static_cast<nb::dlpack::dtype_code>(type.code);
  if (type.bits * type.lanes == 8 && code != Bool) return DType::U8;
  if (type == nb::dtype<float>()) return DType::F32;
  if (type == nb::dtype<int32_t>()) return DType::I32;
  if (type.bits != 16 || type.lanes != 1) return std::nullopt;
  if (code == Float) return DType::F16;
  return code == Bfloat ? std::optional(DType::BF16) : std::nullopt;
}

std::string names_of(Types types) {
  constexpr std::pair<DType, const char*> kNames[] = {{DType::F32, "float32"},
                                                      {DType::F16, "float16"},
                                                      {DType::BF16, "bfloat16"},
                                                      {DType::I32, "int32"},
                                                      {DType::U8, "uint8"}};
  std::vector<const char*> names;
  for (const auto& [type, name] : kNames) {
    if (types.has(type)) names.push_back(name);
  }
  return fmt::format("{}", fmt::join(names, " or "));
}

std::string describe(nb::handle array) {
  return nb::str(nb::getattr(array, "dtype", array.type().attr("__name__"))).c_str();
}

std::string name_of(Place place) {
  if (place.on_host()) return "cpu";
  if (place.type == nb::device::cuda::value) return fmt::format("cuda:{}", place.index);
  return fmt::format("DLPack device {}", place.type);
}

Place place_of(const nb::ndarray<nb::ro>& array) {
  const int type = array.device_type();
  const bool host = type == nb::device::cpu::value || type == nb::device::cuda_host::value;
  return host ? Place{} : Place{type, array.device_id()};
}

/// Sets the extents and the stride. Returns false if no stride leads from row to row.
bool flatten(const nb::ndarray<nb::ro>& array, int column_axes, Tensor& tensor) {
  const auto axes = static_cast<int>(array.ndim());
  bool even = true;
  tensor.rows = tensor.cols = 1;
  for (int axis = axes - 1; axis >= 0; --axis) {
    const auto extent = static_cast<int64_t>(array.shape(axis));
    const bool column = axis >= axes - column_axes;
    if (extent > 1) {
      if (!column && tensor.rows == 1) tensor.stride = array.stride(axis);
      even &= array.stride(axis) == (column ? tensor.cols : tensor.rows * tensor.stride);
    }
    (column ? tensor.cols : tensor.rows) *= extent;
  }
  if (tensor.rows <= 1 || tensor.cols == 0) tensor.stride = tensor.cols;
  return array.size() == 0 || (even && tensor.stride >= tensor.cols);
}

}  // namespace

template <class Access>
Tensor Arrays::take(std::string_view name, nb::handle array, const Form& form) {
  if (array.is_none()) return {};
  Access imported;
  if (!nb::try_cast(exported(name, array), imported, false)) {
    if (Array readable; nb::try_cast(exported(name, array), readable, false)) {
      refuse(nb::value_error, "{} is read-only", name);
    }
    refuse(nb::type_error, "{} must be an array of {}, not {}", name, names_of(form.types),
           describe(array));
  }
  const Array& held = held_.emplace_back(imported);
  const std::optional<DType> type = type_of(held.dtype());
  if (!type || !form.types.has(*type)) {
    refuse(nb::type_error, "{} must be {}, not {}", name, names_of(form.types), describe(array));
  }
  if (place_of(held) != place_) {
    refuse(nb::value_error, "{} must be on {}, not on {}", name, name_of(place_),
           name_of(place_of(held)));
  }
  Tensor tensor = {const_cast<void*>(held.data()), *type};
  if (!tensor && held.size() > 0) refuse(nb::value_error, "{} has no memory of its own", name);
  if (!flatten(held, form.column_axes, tensor) ||
      (form.contiguous && tensor.stride != tensor.cols)) {
    refuse(nb::value_error, "{} must be contiguous{}, but has the strides ({}) for the shape ({})",
           name, form.contiguous ? "" : " within evenly spaced rows",
           fmt::join(std::span(held.stride_ptr(), held.ndim()), ", "),
           fmt::join(std::span(held.shape_ptr(), held.ndim()), ", "));
  }
  if (reinterpret_cast<uintptr_t>(tensor.memory) % size_of(*type) != 0) {
    refuse(nb::value_error, "{} is not aligned to its elements", name);
  }
  return tensor;
}

Tensor Arrays::in(std::string_view name, nb::handle array, const Form& form) {
  return take<Array>(name, array, form);
}

Tensor Arrays::out(std::string_view name, nb::handle array, const Form& form) {
  return take<nb::ndarray<>>(name, array, form);
}

}  // namespace packdot::python
