#include "packdot/npy.h"

#include "fuzz/support.h"
#include "io/input_file.h"

using namespace packdot;
using namespace packdot::fuzz;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  attempt([&] {
    const NpyArray array = read_npy(put("array.npy", text_of(data, size)));
    require(element_count(array.shape) == std::ssize(array.values), "the values fill the shape");
  });
  return 0;
}
