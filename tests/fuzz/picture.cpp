#include "packdot/picture.h"

#include "fuzz/support.h"

using namespace packdot;
using namespace packdot::fuzz;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  attempt([&] {
    const Picture picture = decode_picture(std::as_bytes(std::span(data, size)));
    require(std::ssize(picture.rgb) == int64_t{3} * picture.width * picture.height,
            "the bytes fill the picture");
    resize(picture, {3, 5});
  });
  return 0;
}
