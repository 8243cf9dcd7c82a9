#include "packdot/npy.h"

#include <charconv>
#include <string>

#include "core/check.h"
#include "core/floats.h"
#include "core/math.h"
#include "io/input_file.h"
#include "io/output_file.h"

namespace packdot {
namespace {

/// What follows a key of the header's dictionary.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  const size_t start = header.find_first_not_of(": ", colon);
  check(start != header.npos, "its header has no {}", key);
  return header.substr(start);
}

std::vector<int64_t> shape_of(std::string_view tuple) {
  check(tuple.starts_with('(') && tuple.find(')') != tuple.npos, "its shape is malformed");
  std::vector<int64_t> shape;
  for (size_t at = 1; tuple[at = tuple.find_first_not_of(", ", at)] != ')';) {
    const auto [end, error] = std::from_chars(&tuple[at], &tuple.back(), shape.emplace_back());
    check(error == std::errc(), "its shape is malformed");
    at = end - tuple.data();
  }
  return shape;
}

/// Where a row-major element lies when the first index varies fastest.
int64_t column_major(int64_t index, std::span<const int64_t> shape) {
  int64_t place = 0;
  for (auto extent = shape.rbegin(); extent != shape.rend(); index /= *extent++) {
    place = place * *extent + index % *extent;
  }
  return place;
}

NpyArray parse_npy(std::span<const std::byte> bytes) {
  check(bytes.size() >= 12 && as_text(bytes).starts_with("\x93NUMPY"), "not a .npy file");
  const bool first_version = bytes[6] == std::byte{1};
  const size_t start = first_version ? 10 : 12;
  const size_t size =
      first_version ? load_unaligned<uint16_t>(&bytes[8]) : load_unaligned<uint32_t>(&bytes[8]);
  check(size <= bytes.size() - start, "the file is truncated: it ends inside its header");
  const std::string_view header = as_text(bytes.subspan(start, size));
  const std::span<const std::byte> data = bytes.subspan(start + size);

  const std::string_view type = value_of(header, "descr").substr(1, 3);
  check(type == "<f2" || type == "<f4" || type == "<f8",
        "its elements are '{}', not little-endian floats", type);
  const int element_bytes = type[2] - '0';
  NpyArray array = {shape_of(value_of(header, "shape"))};
  const int64_t count = element_count(array.shape);
  check(std::ssize(data) == count * element_bytes,
        "it has {} bytes of data, but its shape needs {}", data.size(), count * element_bytes);
  const bool fortran = value_of(header, "fortran_order").starts_with("True");
  const DType narrow = element_bytes == 2 ? DType::F16 : DType::F32;
  array.values.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t at = fortran ? column_major(i, array.shape) : i;
    array.values.push_back(element_bytes == 8
                               ? static_cast<float>(load_unaligned<double>(&data[8 * at]))
                               : load_float(data.data(), narrow, at));
  }
  return array;
}

}  // namespace

NpyArray read_npy(const std::filesystem::path& path) {
  const FileBytes file = open_input(path).read();
  return about(path.string(), [&] { return parse_npy(file.bytes); });
}

void write_npy(const std::filesystem::path& path, std::span<const float> values,
               const std::vector<int64_t>& shape) {
  check(element_count(shape) == std::ssize(values), "write_npy: {} values for a shape of {}",
        values.size(), element_count(shape));
  constexpr size_t kPreamble = 10;  // the magic, version 1.0 and the length of the rest
  std::string header("\x93NUMPY\1\0\0\0", kPreamble);
  header += "{'descr': '<f4', 'fortran_order': False, 'shape': (";
  for (const int64_t extent : shape) header += fmt::format("{}, ", extent);
  header += ")}";
  header.resize(round_up(std::ssize(header) + 1, 64), ' ');
  header.back() = '\n';
  store_unaligned<uint16_t>(&header[kPreamble - 2], header.size() - kPreamble);

  OutputFile file(path);
  file.write(std::as_bytes(std::span(header)));
  file.write(std::as_bytes(values));
  file.commit();
}

}  // namespace packdot
