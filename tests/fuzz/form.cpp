// The body of an upload to the server.
#include "fuzz/support.h"
#include "image_request.h"

using namespace packdot;
using namespace packdot::fuzz;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  attempt([&] {
    const std::string body(text_of(data, size));
    const server::ImageForm form = server::read_image_form("multipart/form-data; boundary=b", body);
    server::read_image_request(Json(form.json, "the form"), form.files, !form.files.empty(), {});
  });
  return 0;
}
