#include "bindings.h"
#include "command.h"
#include "packdot/engine.h"
#include "threads.h"

namespace packdot::python {
namespace {

/// They live as long as the process.
struct ErrorTypes {
  nb::handle error;
  nb::handle out_of_memory;
  nb::handle queue_full;
};

void set_error(nb::handle type, std::string_view message) {
  // A message may quote a file, whose bytes need not be UTF-8.
  const nb::object text = nb::steal(
      PyUnicode_DecodeUTF8(message.data(), static_cast<Py_ssize_t>(message.size()), "replace"));
  PyErr_SetObject(type.ptr(), text.ptr());
}

void translate(const std::exception_ptr& thrown, void* payload) {
  const auto& types = *static_cast<const ErrorTypes*>(payload);
  try {
    std::rethrow_exception(thrown);
  } catch (const OutOfMemory& error) {
    set_error(types.out_of_memory, error.what());
  } catch (const QueueFull& error) {
    set_error(types.queue_full, error.what());
  } catch (const Error& error) {
    set_error(types.error, error.what());
  }
}

void bind_errors(nb::module_& module) {
  static ErrorTypes types;
  types.error = PyErr_NewExceptionWithDoc("packdot.Error",
                                          "A refusal or a failure, whose message names the cause.",
                                          PyExc_RuntimeError, nullptr);
  types.out_of_memory = PyErr_NewExceptionWithDoc(
      "packdot.OutOfMemoryError", "The host or a device has too little memory left.",
      nb::make_tuple(types.error, nb::handle(PyExc_MemoryError)).ptr(), nullptr);
  types.queue_full = PyErr_NewExceptionWithDoc(
      "packdot.QueueFullError", "More requests would wait than an engine's queue holds.",
      types.error.ptr(), nullptr);
  module.attr("QueueFullError") = types.queue_full;
  module.attr("Error") = types.error;
  module.attr("OutOfMemoryError") = types.out_of_memory;
  nb::register_exception_translator(translate, &types);
}

}  // namespace
}  // namespace packdot::python

NB_MODULE(_core, module) {
  using namespace packdot::python;
  // PyTorch's registries hold on to objects until after the interpreter has ended.
  nb::set_leak_warnings(false);
  module.attr("version") = PACKDOT_VERSION;
  Unattended::find_main_thread();
  bind_errors(module);
  bind_devices(module);
  bind_matrices(module);
  bind_checkpoints(module);
  bind_adapters(module);
  bind_ops(module);
  bind_caches(module);
  bind_pages(module);
  bind_requests(module);
  bind_language(module);
  bind_engine(module);
  bind_pictures(module);
  bind_images(module);
  module.def("command", [](const std::vector<nb::bytes>& given) {
    std::vector<std::string> words;
    words.reserve(given.size());
    for (const nb::bytes& word : given) words.emplace_back(word.c_str(), word.size());
    return packdot::cli::command(std::move(words));
  });
}
