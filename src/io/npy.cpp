#include "io/npy.h"

#include <string>

#include "core/check.h"
#include "core/floats.h"
#include "core/math.h"
#include "io/input_file.h"
#include "io/output_file.h"

namespace packdot {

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
