// The one entry point. worker.js calls it with one request at a time.
#include <new>

#include "messages.h"
#include "models.h"
#include "packdot/warning.h"

namespace packdot::web {
namespace {

void serve(const Json& request) {
  static std::unique_ptr<Model> model;
  const std::string method = request["method"].text();
  if (model) {
    model->call(method, request);
  } else {
    model = method == "loadChat" ? load_chat(request) : load_images(request);
  }
}

}  // namespace

extern "C" void packdot_serve(const char* request) {
  const WarningScope warnings([](std::string_view message) { send("warning", message); });
  try {
    serve(Json(request, "the request"));
  } catch (const std::bad_alloc&) {
    send("error", "out of memory: WebAssembly has at most 4 GiB");
  } catch (const std::exception& error) {
    send("error", error.what());
  }
}

}  // namespace packdot::web
