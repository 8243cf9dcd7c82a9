// Python's arrays as tensors, through DLPack, and results as NumPy arrays. Neither way copies.
#pragma once

#include <nanobind/ndarray.h>

#include <initializer_list>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "bindings.h"
#include "packdot/tensor.h"

namespace packdot::python {

/// Where memory lies, in DLPack's terms.
struct Place {
  int type = nb::device::cpu::value;
  int index = 0;

  bool on_host() const { return type == nb::device::cpu::value; }
  bool operator==(const Place&) const = default;
};

/// A set of element types. U8 stands for every type of one byte.
struct Types {
  constexpr Types(std::initializer_list<DType> types) {
    for (const DType type : types) bits |= 1U << static_cast<int>(type);
  }
  constexpr bool has(DType type) const { return (bits >> static_cast<int>(type) & 1) != 0; }

  unsigned bits = 0;
};

inline constexpr Types kFloats = {DType::F32, DType::F16, DType::BF16};

/// How an argument is read as a matrix.
struct Form {
  Types types = kFloats;
  int column_axes = 1;  ///< the last axes, which make a row and have no gaps; the rest count rows
  bool contiguous = false;
};

inline constexpr Form kIndices = {{DType::I32}};
/// [tokens, heads, size].
inline constexpr Form kHeads = {kFloats, 2};

/// The array arguments of one call, which it keeps alive. A refusal is a TypeError or a ValueError
/// that names the argument. None gives an absent tensor.
class Arrays {
 public:
  explicit Arrays(Place place = {}) : place_(place) {}

  Tensor in(std::string_view name, nb::handle array, const Form& form = {});
  Tensor out(std::string_view name, nb::handle array, const Form& form = {});

  /// All of a contiguous array, which lies on the host.
  template <class T = std::byte>
  std::span<const T> span(std::string_view name, nb::handle array, Types types) {
    const Tensor all = in(name, array, {types, 1, true});
    return {all.row<T>(0), all.rows * all.cols * size_of(all.type) / sizeof(T)};
  }

 private:
  using Array = nb::ndarray<nb::ro>;

  template <class Access>
  Tensor take(std::string_view name, nb::handle array, const Form& form);

  Place place_;
  std::vector<Array> held_;
};

template <class T>
nb::capsule capsule_of(T value) {
  return {new T(std::move(value)), [](void* held) noexcept { delete static_cast<T*>(held); }};
}

/// A view of memory that `owner` keeps alive.
template <class T>
nb::object to_numpy(T* data, std::initializer_list<size_t> shape, nb::handle owner) {
  return nb::cast(nb::ndarray<nb::numpy, T>(data, shape, owner), nb::rv_policy::reference);
}

template <class T>
nb::object to_numpy(std::vector<T> values, std::initializer_list<size_t> shape) {
  T* const data = values.data();  // moving the vector leaves its elements where they are
  return to_numpy(data, shape, capsule_of(std::move(values)));
}

template <class T>
nb::object to_numpy(std::vector<T> values) {
  const size_t count = values.size();
  return to_numpy(std::move(values), {count});
}

}  // namespace packdot::python
