// A bundle's manifest, beside files that are named for their sizes.
#include <string>

#include "fuzz/support.h"
#include "io/flux/parts.h"

using namespace packdot;
using namespace packdot::fuzz;

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  for (size_t size = 2; size <= 1024; size *= 2)
    put(std::to_string(size), std::string(size, '\x35'));
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  return mutate_json(data, size, most, seed);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  put(flux::kManifest, text_of(data, size));
  attempt([&] {
    read_all(flux::open_bundle(folder()));
    open_image_part(folder(), ImagePart::Transformer);
  });
  return 0;
}
